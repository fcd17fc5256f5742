"""One heat of the race: time one sampler on one target, check its answer, and print a line of JSON.

    python benchmarks/heat.py POSTERIORDB SAMPLER TARGET SEED

ESS is the least bulk or tail ESS over the reported quantities, as ArviZ computes it. `cold` counts
compilation and warm-up; `warm` counts warm-up but no compilation. A peer runs a pilot, and its
sampling time is scaled to exactly the ESS wanted, so it pays for no overshoot and no diagnostics.
jaxmc is timed whole, from the call to the result.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from peers import ON_TWO_DEVICES, PEERS
from targets import TARGETS
from timing import timed

import jaxmc

WANTED_ESS = 10_000


def judge(target, draws):
    """ESS, R-hat and the worst errors of mean and spread, in reference standard deviations."""
    from judging import arviz, least_ess  # Only now: it must not load what a sampler would.

    values = np.asarray(jax.jit(jax.vmap(jax.vmap(target.report)))(jnp.asarray(np.asarray(draws))))
    ess = least_ess(values)
    mean_error = float(np.max(np.abs(values.mean((0, 1)) - target.mean) / target.sd))
    sd_error = float(np.max(np.abs(values.std((0, 1)) / target.sd - 1)))
    slack = 4.5 * np.sqrt(1 / max(ess, 100) + 1e-4)  # the reference holds 10,000 draws itself
    right = bool(ess > 100 and mean_error < slack and sd_error < 4 * slack)
    return {
        "ess": ess,
        "rhat": float(arviz.rhat(values).max()),
        "mean_error": mean_error,
        "sd_error": sd_error,
        "right": right,
    }


def race(sampler, target, seed=0):
    key = jax.random.key(seed)
    if sampler == "jaxmc":

        def run(k):
            init = jnp.zeros(target.dim)
            return jaxmc.sample(target.log_density, init, key=k, target_ess=WANTED_ESS, progress=False).draws

        draws, cold = timed(run, key)
        _, warm = timed(run, jax.random.fold_in(key, 2))
        verdict = judge(target, draws)
        shortfall = max(1.0, WANTED_ESS / verdict["ess"])
        return dict(cold=cold * shortfall, warm=warm * shortfall, **verdict)
    draws, gradients, compile_s, warmup_s, sampling_s = PEERS[sampler](target, key)
    verdict = judge(target, draws)
    warm = warmup_s + sampling_s * WANTED_ESS / verdict["ess"]
    return dict(cold=compile_s + warm, warm=warm, gradients_per_ess=gradients / verdict["ess"], **verdict)


if __name__ == "__main__":
    root, sampler, name, seed = sys.argv[1:]
    jax.config.update("jax_enable_x64", True)
    if sampler in ON_TWO_DEVICES:
        jax.config.update("jax_num_cpu_devices", 2)
    print(json.dumps(race(sampler, TARGETS[name](root), int(seed))))

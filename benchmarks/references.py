"""Write references.json: the moments of the simulated targets, from long runs of NumPyro's NUTS."""

import json
from pathlib import Path

import arviz
import jax
import numpy as np
from judging import least_ess
from numpyro.infer import MCMC, NUTS
from simulated import SIMULATED

LEAST_ESS = 10_000


def reference(build):
    dim, log_density, report = build()
    kernel = NUTS(potential_fn=lambda x: -log_density(x), target_accept_prob=0.95, dense_mass=dim < 10)
    sampler = MCMC(kernel, num_warmup=1000, num_samples=15_000, num_chains=2, progress_bar=False)
    starts = np.random.default_rng(0).normal(0, 0.1, (2, dim))
    parts, ess, divergences = [], 0, 0
    while ess < LEAST_ESS:
        sampler.run(jax.random.key(len(parts)), init_params=starts)
        sampler.post_warmup_state = sampler.last_state
        parts.append(jax.jit(jax.vmap(jax.vmap(report)))(np.asarray(sampler.get_samples(True))))
        values = np.concatenate(parts, axis=1)
        ess = least_ess(values)
        divergences += int(sampler.get_extra_fields()["diverging"].sum())
    run = {"draws": values[..., 0].size, "ess": round(ess), "divergences": divergences}
    run["rhat"] = round(float(arviz.rhat(values).max()), 4)
    print(build.__name__, run, flush=True)
    moments = {"mean": values.mean((0, 1)), "sd": values.std((0, 1))}
    return run | {name: [float(f"{value:.5g}") for value in row] for name, row in moments.items()}


jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
lines = [f'"{build.__name__}": {json.dumps(reference(build))}' for build in SIMULATED]
Path(__file__).with_suffix(".json").write_text("{\n" + ",\n".join(lines) + "\n}\n")

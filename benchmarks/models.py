"""Time a NumPyro and a PyMC model to an effective sample size of 10,000, from the model to its draws.

    python benchmarks/models.py

Every heat has a process of its own. Run nothing else meanwhile. ESS is the least bulk or tail ESS over the
parameters and deterministics, as ArviZ computes it. `cold` is a process's first call, after its imports, and
`warm` is a later one, on the same model.

A peer runs one chain on each core, and its sampling time is scaled to exactly the ESS wanted, so it pays for
no overshoot and no diagnostics. PyTensor's and Numba's caches on disk are filled beforehand, and what NumPyro
compiles again in a warm call is not counted. jaxmc is timed whole, with its checks and any overshoot.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
from timing import add_nutpie_option, print_row, python_for, timed

sys.path.append(str(Path(__file__).resolve().parents[1]))
from jaxmc.base.limits import num_cores
from jaxmc.interop.numpyro import sample_numpyro
from jaxmc.interop.pymc import sample_pymc
from tests.interop.models import dataset, numpyro_model, pymc_model

WANTED_ESS, PEER_DRAWS, WARMUP = 10_000, 20_000, 1000
NAMES = ("mean", "spread", "noise", "weights", "offset", "level")


def jaxmc_numpyro(_):
    import numpyro  # noqa: F401

    def run(seed):
        key = jax.random.key(seed)
        return sample_numpyro(numpyro_model, *dataset(), key=key, target_ess=WANTED_ESS, progress=False).draws

    return run


def jaxmc_pymc(_):
    model = pymc_model(*dataset())
    return lambda seed: (
        sample_pymc(model, key=jax.random.key(seed), target_ess=WANTED_ESS, progress=False).draws
    )


def numpyro_nuts(num_draws, dense=False):
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_num_cpu_devices", num_cores())
    kernel = NUTS(numpyro_model, dense_mass=dense)
    mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=num_draws, num_chains=num_cores(), progress_bar=False)

    def run(seed):
        mcmc.run(jax.random.key(seed), *dataset())
        return mcmc.get_samples(group_by_chain=True)

    return run


def nutpie_numba(num_draws, low_rank=False):
    import nutpie

    settings = {"adaptation": "low_rank"} if low_rank else {}
    model, compiled = pymc_model(*dataset()), []

    def run(seed):
        compiled[:] = compiled or [nutpie.compile_pymc_model(model, backend="numba")]
        options = {"chains": num_cores(), "seed": seed + 1, "progress_bar": False, "save_warmup": False}
        trace = nutpie.sample(compiled[0], draws=num_draws, **options, **settings)
        return {name: trace.posterior[name].values for name in NAMES}

    return run


SAMPLERS = {
    "jaxmc_numpyro": jaxmc_numpyro,
    "numpyro_nuts": numpyro_nuts,
    "numpyro_dense": lambda num_draws: numpyro_nuts(num_draws, dense=True),
    "jaxmc_pymc": jaxmc_pymc,
    "nutpie_numba": nutpie_numba,
    "nutpie_low_rank": lambda num_draws: nutpie_numba(num_draws, low_rank=True),
}
RACES = {
    "NumPyro": ("jaxmc_numpyro", "numpyro_nuts", "numpyro_dense"),
    "PyMC": ("jaxmc_pymc", "nutpie_numba", "nutpie_low_rank"),
}


def judge(draws):
    """The least ESS, and each quantity's mean and standard deviation."""
    from judging import least_ess

    values = np.concatenate([np.atleast_3d(np.asarray(draws[name], float)) for name in NAMES], -1)
    return {"ess": least_ess(values), "mean": values.mean((0, 1)).tolist(), "sd": values.std((0, 1)).tolist()}


def measure(sampler, num_draws, num_calls):
    """One heat, in this process. Each call has its own seed."""
    run, compiling = SAMPLERS[sampler](num_draws), []

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiling.append(seconds)

    calls = [timed(run, 0)]
    if sampler.startswith("numpyro"):
        jax.monitoring.register_event_duration_secs_listener(listen)
    for seed in range(1, num_calls):
        draws, seconds = timed(run, seed)
        calls.append((draws, seconds - sum(compiling)))
        compiling.clear()
    return [{"seconds": seconds, **judge(draws)} for draws, seconds in calls]


def heat(options, sampler, num_draws, num_calls):
    command = [python_for(sampler, options), __file__, "--heat", sampler, str(num_draws), str(num_calls)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def to_wanted_ess(calls, share):
    """Cold and warm seconds, had the `share` of a warm call that goes on kept draws given the ESS wanted."""
    warm = geometric_mean(call["seconds"] for call in calls[1:])
    scale = WANTED_ESS / geometric_mean(call["ess"] for call in calls)
    return np.array([calls[0]["seconds"], warm]) + warm * share * (scale - 1)


def race(options, model):
    (ours, *peers), num_draws = RACES[model], PEER_DRAWS // num_cores()
    if model == "PyMC":
        heat(options, peers[0], 100, 1)
    rows = {sampler: heat(options, sampler, num_draws, 1 + options.warm) for sampler in RACES[model]}
    times = {peer: to_wanted_ess(rows[peer], num_draws / (num_draws + WARMUP)) for peer in peers}
    times[ours] = np.maximum(to_wanted_ess(rows[ours], 0), to_wanted_ess(rows[ours], 1))
    for sampler, calls in rows.items():
        apart = np.abs(np.subtract(calls[0]["mean"], rows[ours][0]["mean"])) / calls[0]["sd"]
        ess = f"{geometric_mean(call['ess'] for call in calls):,.0f}"
        ratios = [f"{ratio:.1f}x" for ratio in times[sampler] / times[ours]]
        print_row(model, sampler, ess, f"{apart.max():.3f}", *times[sampler], *ratios)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument(
        "--warm", type=int, default=3, help="warm calls, of which the geometric mean is given"
    )
    parser.add_argument("--heat", nargs=3, help=argparse.SUPPRESS)
    add_nutpie_option(parser)
    options = parser.parse_args()
    if options.heat:
        print(json.dumps(measure(options.heat[0], *map(int, options.heat[1:]))))
        return
    columns = ["ESS", "Means from jaxmc's, sd", "Cold, s", "Warm, s", "Cold ratio", "Warm ratio"]
    print_row("Model", "Sampler", *columns, header=True)
    for model in options.models:
        race(options, model)


if __name__ == "__main__":
    main()

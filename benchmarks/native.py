"""One heat of the race for a native sampler, on the target's Stan program. Prints a line of JSON.

    python benchmarks/native.py POSTERIORDB SAMPLER TARGET_OR_POSTERIOR SEED [ESS]

Gradients come from stanli, which needs no compiler. Each sampler runs four chains on all cores with its own
warm-up, and its sampling time is scaled to the ESS wanted. A heat is right if its chains agree. For a
posterior that is named in full, it also prints the means and their standard errors.
"""

import json
import re
import sys
import time
import zipfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

DRAWS, WANTED_ESS = 1000, 10_000

POSTERIORS = {
    "eight_schools": "eight_schools-eight_schools_noncentered",
    "ar5": "arK-arK",
    "kidiq": "kidiq-kidscore_interaction",
    "diamonds": "diamonds-diamonds",
    "garch": "garch-garch11",
    "mixture": "low_dim_gauss_mix-low_dim_gauss_mix",
    "gp_poisson": "gp_pois_regr-gp_pois_regr",
    "motorcycle_gp": "mcycle_gp-accel_gp",
}


def program(root, posterior):
    """The path of a posterior's Stan program, and its data."""
    base, (data, model) = Path(root) / "posterior_database", posterior.split("-")
    with zipfile.ZipFile(base / f"data/data/{data}.json.zip") as archive:
        return str(base / f"models/stan/{model}.stan"), json.loads(archive.read(f"{data}.json"))


# Each returns a call that samples. That gives the draws, and the work that they and warm-up took: in
# gradients, or for WALNUTS, which does not count those, in iterations.


def stan(metric, path, data, seed):
    import stanli

    model = stanli.Model(stan_file=path, data=data)

    def run():
        fit = model.sample(seed=seed, refresh=0, save_warmup=True, metric=metric)
        steps = fit["n_leapfrog__"].reshape(fit.n_chains, -1)
        return fit.draws()[:, -DRAWS:], steps[:, -DRAWS:].sum(), steps[:, :-DRAWS].sum()

    return run


def nutpie_stan(adaptation, path, data, seed):
    import nutpie
    import stanli
    from nutpie.compile_stan import CompiledStanModel

    # nutpie stops if generated quantities fail, as those of lotka_volterra do in warm-up.
    code = re.split(r"^generated quantities", Path(path).read_text(), flags=re.MULTILINE)[0]
    bridge = stanli.bridgestan_model(stan_code=code, data=data)
    library = nutpie._lib.StanLibrary(str(bridge.lib_path))
    model = nutpie._lib.StanModel(library, {}, {}, {}, seed, bridge.data, None)
    compiled = CompiledStanModel(code="", library=library, dims={}, _coords={}, model=model, data={})
    options = {"mass_matrix_eigval_cutoff": 2.0} if adaptation == "low_rank" else {}

    def run():
        trace = nutpie.sample(
            compiled, chains=4, draws=DRAWS, seed=seed, progress_bar=False, adaptation=adaptation, **options
        )
        kept, spent = (float(each.n_steps.sum()) for each in (trace.sample_stats, trace.warmup_sample_stats))
        columns = [
            each.values.reshape(4, DRAWS, -1, order="F") for each in trace.posterior.data_vars.values()
        ]
        return np.concatenate(columns, -1), kept, spent

    return run


def walnuts(path, data, seed):
    import stanli
    import walnutpie

    bridge = stanli.bridgestan_model(stan_file=path, data=data)

    def run():
        chains = walnutpie.walnuts_stan(bridge, seed=seed, min_sampling_iter=DRAWS, save_warmup=True)
        spent = np.mean([len(chain.warmup.warmup_draws) for chain in chains])
        return np.stack([chain.data for chain in chains]), DRAWS, spent

    return run


NATIVE = {
    "stan_diag": partial(stan, "diag_e"),
    "stan_dense": partial(stan, "dense_e"),
    "nutpie_stan_diag": partial(nutpie_stan, "diag"),
    "nutpie_stan_low_rank": partial(nutpie_stan, "low_rank"),
    "walnuts": walnuts,
}


def race(root, sampler, target, seed, wanted=WANTED_ESS):
    import stanli
    from judging import arviz, least_ess

    path, data = program(root, POSTERIORS.get(target, target))
    import_module({"stan": "stanli", "walnuts": "walnutpie"}.get(family := sampler.split("_")[0], family))
    began = time.perf_counter()
    run, prepared = NATIVE[sampler](path, data, int(seed) + 1), time.perf_counter()
    (draws, kept, spent), seconds = run(), time.perf_counter() - prepared
    parameters = draws[..., : stanli.bridgestan_model(stan_file=path, data=data).param_num()]
    ess, rhat = least_ess(parameters), float(arviz.rhat(parameters).max())
    work = float(spent + kept * float(wanted) / ess)
    warm = seconds * work / float(spent + kept)
    means = {"mean": parameters.mean((0, 1)).tolist(), "mcse": arviz.mcse(parameters).tolist()}
    return (means if target not in POSTERIORS else {}) | {
        "gradients": None if sampler == "walnuts" else work,
        "cold": prepared - began + warm,
        "warm": warm,
        "ess": ess,
        "rhat": rhat,
        "right": ess > 100 and rhat < 1.05,
    }


if __name__ == "__main__":
    print(json.dumps(race(*sys.argv[1:])))

"""One hierarchical model, with positive and simplex parameters, written in NumPyro and in PyMC."""

import numpy as np

TOWNS, SOURCES = ["Leeds", "York", "Hull", "Bath", "Ely", "Ripon"], ["road", "rail", "air"]


def dataset(seed=0, size=90):
    """Each reading is its town's level, plus a weighted mean of three sources, plus noise."""
    rng = np.random.default_rng(seed)
    town, sources = np.arange(size) % len(TOWNS), rng.normal(size=(size, len(SOURCES)))
    return (
        town,
        sources,
        rng.normal(1, 0.5, len(TOWNS))[town] + sources @ [0.6, 0.3, 0.1] + rng.normal(size=size),
    )


def numpyro_model(town, sources, readings):
    import numpyro
    import numpyro.distributions as dist

    mean = numpyro.sample("mean", dist.Normal(0, 2))
    spread = numpyro.sample("spread", dist.HalfNormal(0.5))
    noise = numpyro.sample("noise", dist.LogNormal(0, 1))
    weights = numpyro.sample("weights", dist.Dirichlet(np.full(len(SOURCES), 2.0)))
    with numpyro.plate("town", len(TOWNS)):
        level = numpyro.deterministic("level", mean + spread * numpyro.sample("offset", dist.Normal()))
    with numpyro.plate("reading", len(readings)):
        numpyro.sample("y", dist.Normal(level[town] + sources @ weights, noise), obs=readings)


def pymc_model(town, sources, readings):
    import pymc as pm

    with pm.Model(coords={"town": TOWNS, "source": SOURCES, "reading": range(len(readings))}) as model:
        mean = pm.Normal("mean", 0, 2)
        spread = pm.HalfNormal("spread", 0.5)
        noise = pm.LogNormal("noise", 0, 1)
        weights = pm.Dirichlet("weights", np.full(len(SOURCES), 2.0), dims="source")
        level = pm.Deterministic("level", mean + spread * pm.Normal("offset", dims="town"), dims="town")
        centre = level[town] + pm.Data("sources", sources) @ weights
        pm.Normal("y", centre, noise, observed=pm.Data("readings", readings), dims="reading")
    return model

"""Posteriors with known moments, as unconstrained JAX log densities on a flat vector.

Data and reference moments come from posteriordb (BSD-3, Stan Developers), read in its own layout.
Each builder takes the folder of a posteriordb clone. Enable float64 before calling one.
"""

import json
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, sigmoid
from jax.scipy.stats import cauchy, norm, t
from simulated import SIMULATED


class Target(NamedTuple):
    dim: int
    log_density: Callable
    report: Callable  # unconstrained vector -> the quantities that the reference lists, in its order
    mean: np.ndarray
    sd: np.ndarray


def load(root, posterior):
    """Return a posterior's data, reference means and reference standard deviations."""
    base = Path(root) / "posterior_database"
    name = posterior.split("-")[0]
    with zipfile.ZipFile(base / f"data/data/{name}.json.zip") as archive:
        data = {k: np.asarray(v) for k, v in json.loads(archive.read(f"{name}.json")).items()}

    def moment(kind):
        path = base / f"reference_posteriors/summary_statistics/{kind}/{kind}/{posterior}.json"
        return np.asarray(json.loads(path.read_text())[kind])

    mean = moment("mean_value")
    return data, mean, np.sqrt(moment("mean_squared_value") - mean**2)


def regression(design, response, prior, mean, sd):
    """Normal linear regression; the last coordinate is log sigma."""

    def log_density(x):
        beta, sigma = x[:-1], jnp.exp(x[-1])
        residual = response - design @ beta
        fit = -0.5 * jnp.sum(residual**2) / sigma**2 - len(response) * x[-1]
        return fit + prior(beta, sigma) + x[-1]

    return Target(design.shape[1] + 1, log_density, lambda x: x.at[-1].set(jnp.exp(x[-1])), mean, sd)


def columns(*parts):
    return np.column_stack(np.broadcast_arrays(*parts)).astype(float)


def eight_schools(root):
    d, mean, sd = load(root, "eight_schools-eight_schools_noncentered")

    def report(x):
        return jnp.hstack([x[8] + jnp.exp(x[9]) * x[:8], x[8], jnp.exp(x[9])])

    def log_density(x):
        v = report(x)
        prior = norm.logpdf(x[:8]).sum() + norm.logpdf(v[8], 0, 5) + cauchy.logpdf(v[9], 0, 5)
        return prior + x[9] + norm.logpdf(d["y"], v[:8], d["sigma"]).sum()

    return Target(10, log_density, report, mean, sd)


def ar5(root):
    d, mean, sd = load(root, "arK-arK")
    y, order = d["y"], int(d["K"])
    design = columns(1, *(y[order - lag : -lag] for lag in range(1, order + 1)))
    return regression(
        design, y[order:], lambda b, s: norm.logpdf(b, 0, 10).sum() + cauchy.logpdf(s, 0, 2.5), mean, sd
    )


def diamonds(root):
    d, mean, sd = load(root, "diamonds-diamonds")
    design = columns(*(d["X"][:, 1:] - d["X"][:, 1:].mean(0)).T, 1)

    def prior(b, s):
        return norm.logpdf(b[:-1]).sum() + t.logpdf(b[-1], 3, 8, 10) + t.logpdf(s, 3, 0, 10)

    return regression(design, d["Y"], prior, mean, sd)


def kidiq(root):
    d, mean, sd = load(root, "kidiq-kidscore_interaction")
    design = columns(1, d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"])
    return regression(design, d["kid_score"], lambda b, s: cauchy.logpdf(s, 0, 2.5), mean, sd)


def garch(root):
    d, mean, sd = load(root, "garch-garch11")
    y, first = d["y"], float(d["sigma1"]) ** 2

    def report(x):
        return jnp.stack([x[0], jnp.exp(x[1]), sigmoid(x[2]), sigmoid(-x[2]) * sigmoid(x[3])])

    def log_density(x):
        mu, floor, shock, memory = report(x)

        def advance(variance, previous):
            variance = floor + shock * (previous - mu) ** 2 + memory * variance
            return variance, variance

        variance = jnp.hstack([first, jax.lax.scan(advance, jnp.asarray(first), y[:-1])[1]])
        jacobian = x[1] + jnp.sum(log_sigmoid(x[2:]) + log_sigmoid(-x[2:])) + log_sigmoid(-x[2])
        return jacobian - 0.5 * jnp.sum(jnp.log(variance) + (y - mu) ** 2 / variance)

    return Target(4, log_density, report, mean, sd)


def mixture(root):
    d, mean, sd = load(root, "low_dim_gauss_mix-low_dim_gauss_mix")

    def report(x):
        return jnp.hstack([x[0], x[0] + jnp.exp(x[1]), jnp.exp(x[2:4]), sigmoid(x[4])])

    def log_density(x):
        v = report(x)
        left = log_sigmoid(x[4]) + norm.logpdf(d["y"], v[0], v[2])
        right = log_sigmoid(-x[4]) + norm.logpdf(d["y"], v[1], v[3])
        prior = norm.logpdf(v[:4], 0, 2).sum() + 5 * (log_sigmoid(x[4]) + log_sigmoid(-x[4]))
        return prior + x[1:4].sum() + jnp.logaddexp(left, right).sum()

    return Target(5, log_density, report, mean, sd)


def gp_poisson(root):
    d, mean, sd = load(root, "gp_pois_regr-gp_pois_regr")
    squared_gaps = (d["x"][:, None] - d["x"]) ** 2.0

    def report(x):
        length, scale = jnp.exp(x[:2])
        cov = scale**2 * jnp.exp(-0.5 * squared_gaps / length**2) + 1e-10 * jnp.eye(11)
        return jnp.hstack([length, scale, jnp.linalg.cholesky(cov) @ x[2:]])

    def log_density(x):
        v = report(x)
        prior = 25 * x[0] - 4 * v[0] + norm.logpdf(v[1], 0, 2) + x[1] + norm.logpdf(x[2:]).sum()
        return prior + jnp.sum(d["k"] * v[2:] - jnp.exp(v[2:]))

    return Target(13, log_density, report, mean, sd)


def motorcycle_gp(root):
    d, mean, sd = load(root, "mcycle_gp-accel_gp")
    split = 3 + int(d["NBgp_1"])
    logged = np.array([1, 2, split + 1, split + 2])

    def smooth(x, basis, frequency, centre, spread):
        scale, length = jnp.exp(x[1:3])
        weight = scale * jnp.sqrt(jnp.sqrt(2 * jnp.pi) * length) * jnp.exp(-0.25 * (length * frequency) ** 2)
        prior = t.logpdf(x[0], 3, centre, spread) + t.logpdf(scale, 3, 0, 36) + x[1]
        prior += -1.124909 * x[2] - 0.0177 / length + norm.logpdf(x[3:]).sum()
        return x[0] + basis @ (weight * x[3:]), prior

    def log_density(x):
        loc, a = smooth(x[:split], d["Xgp_1"], d["slambda_1"][:, 0], -13, 36)
        log_scale, b = smooth(x[split:], d["Xgp_sigma_1"], d["slambda_sigma_1"][:, 0], 0, 10)
        return a + b - jnp.sum(log_scale + 0.5 * ((d["Y"] - loc) * jnp.exp(-log_scale)) ** 2)

    return Target(len(mean), log_density, lambda x: x.at[logged].set(jnp.exp(x[logged])), mean, sd)


def rotated_gaussian(root, dim=100, seed=0):
    """A Gaussian with condition number 1e4 in a random basis."""
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(dim, dim)))[0]
    variances = np.geomspace(1e-2, 1e2, dim)
    precision = (basis / variances) @ basis.T
    sd = np.sqrt((basis**2) @ variances)
    return Target(dim, lambda x: -0.5 * x @ (precision @ x), lambda x: x, np.zeros(dim), sd)


def wide_logistic(root, dim=1000):
    """Independent logistic coordinates with scales from 0.1 to 10."""
    scale = np.geomspace(0.1, 10, dim)

    def log_density(x):
        return jnp.sum(log_sigmoid(x / scale) + log_sigmoid(-x / scale))

    return Target(dim, log_density, lambda x: x, np.zeros(dim), scale * np.pi / np.sqrt(3))


def with_reference(build, root):
    moments = json.loads(Path(__file__).with_name("references.json").read_text())[build.__name__]
    return Target(*build(), np.array(moments["mean"]), np.array(moments["sd"]))


YARDSTICK = {
    build.__name__: build
    for build in (
        eight_schools, ar5, kidiq, diamonds, garch, mixture, gp_poisson, motorcycle_gp,
        rotated_gaussian, wide_logistic,
    )
}  # fmt: skip
FAMILIES = {build.__name__: partial(with_reference, build) for build in SIMULATED}
TARGETS = YARDSTICK | FAMILIES

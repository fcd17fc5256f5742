"""Ten large models, written as users first write them, on simulated data.

Each builder takes a random generator and a size, and returns a log density and a start.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid
from jax.scipy.stats import norm
from jax.scipy.stats import t as student
from scipy.spatial import Delaunay
from scipy.special import expit


def normal(x, mean=0.0, sd=1.0):
    return norm.logpdf(x, mean, sd).sum()


def half_normal(log_x, sd=1.0):
    return normal(jnp.exp(log_x), 0, sd) + jnp.sum(log_x)


def half_cauchy(log_x):
    return jnp.sum(log_x - jax.nn.softplus(2 * log_x))


def bernoulli(y, logit):
    return log_sigmoid((2 * y - 1) * logit).sum()


def poisson(y, log_rate):
    return jnp.sum(y * log_rate - jnp.exp(log_rate))


def crossed(rng, size):
    """Ratings by users of items, with very uneven counts."""
    users, items, n = int(1000 * size), int(300 * size), int(12000 * size)
    weights = 1 / (3 + np.arange(items))
    u, i = rng.integers(users, size=n), rng.choice(items, n, p=weights / weights.sum())
    y = 3 + rng.normal(0, 0.3, users)[u] + rng.normal(0, 0.8, items)[i] + rng.normal(0, 1, n)

    def log_density(p):
        s = jnp.exp(p["log_sd"])
        prior = (
            half_normal(p["log_sd"])
            + normal(p["mean"], 0, 10)
            + normal(p["user"], 0, s[0])
            + normal(p["item"], 0, s[1])
        )
        return prior + normal(y, p["mean"] + p["user"][u] + p["item"][i], s[2])

    return log_density, {"mean": 0.0, "log_sd": np.zeros(3), "user": np.zeros(users), "item": np.zeros(items)}


def slopes(rng, size):
    """Logistic regression whose intercept and slope vary by group. Most groups are small."""
    groups, n = int(600 * size), int(6000 * size)
    weights = rng.lognormal(0, 1, groups)
    g, x = rng.choice(groups, n, p=weights / weights.sum()), rng.normal(size=n)
    effects = rng.normal([-0.5, 1.0], [1.0, 0.3], (groups, 2))
    y = 1.0 * (rng.logistic(size=n) < effects[g, 0] + effects[g, 1] * x)

    def log_density(p):
        prior = (
            half_normal(p["log_sd"])
            + normal(p["mean"], 0, 3)
            + normal(p["effect"], p["mean"], jnp.exp(p["log_sd"]))
        )
        return prior + bernoulli(y, p["effect"][g, 0] + p["effect"][g, 1] * x)

    return log_density, {"mean": np.zeros(2), "log_sd": np.zeros(2), "effect": np.zeros((groups, 2))}


def level(rng, size):
    """A random walk seen through noise."""
    n = int(1000 * size)
    y = np.cumsum(rng.normal(0, 0.1, n)) + rng.normal(0, 1, n)

    def log_density(p):
        s = jnp.exp(p["log_sd"])
        walk = normal(p["level"][0], 0, 10) + normal(jnp.diff(p["level"]), 0, s[0])
        return half_normal(p["log_sd"]) + walk + normal(y, p["level"], s[1])

    return log_density, {"log_sd": np.zeros(2), "level": np.zeros(n)}


def volatility(rng, size):
    """Returns whose log variance is an AR(1) process."""
    n = int(1500 * size)
    h = np.zeros(n)
    for t in range(1, n):
        h[t] = 0.97 * h[t - 1] + rng.normal(0, 0.2)
    y = rng.normal(0, np.exp((h - 1) / 2))

    def log_density(p):
        keep, sd, h = jnp.tanh(p["keep"]), jnp.exp(p["log_sd"]), p["h"] - p["mean"]
        prior = normal(p["keep"], 2, 1) + half_normal(p["log_sd"]) + normal(p["mean"], 0, 3)
        path = normal(h[0], 0, sd * jnp.cosh(p["keep"])) + normal(h[1:], keep * h[:-1], sd)
        return prior + path + normal(y, 0, jnp.exp(p["h"] / 2))

    return log_density, {"keep": 0.0, "log_sd": 0.0, "mean": 0.0, "h": np.zeros(n)}


def disease_map(rng, size):
    """Counts on a grid, with an intrinsic autoregressive field."""
    side = int(32 * size**0.5)
    grid = np.linspace(0, 1, side)
    y = rng.poisson(np.exp(0.5 + 0.6 * np.sin(5 * grid)[:, None] * np.cos(4 * grid)))

    def log_density(p):
        f = p["field"]
        rough = jnp.sum(jnp.diff(f, axis=0) ** 2) + jnp.sum(jnp.diff(f, axis=1) ** 2)
        field = (
            -0.5 * rough * jnp.exp(-2 * p["log_sd"]) - (f.size - 1) * p["log_sd"] + normal(f.mean(), 0, 0.001)
        )
        return half_normal(p["log_sd"]) + normal(p["mean"], 0, 3) + field + poisson(y, p["mean"] + f)

    return log_density, {"log_sd": 0.0, "mean": 0.0, "field": np.zeros((side, side))}


def horseshoe(rng, size):
    """Regression with a regularised horseshoe prior, non-centred: five signals among many columns."""
    n, columns = int(100 * size), int(200 * size)
    x = rng.normal(size=(n, columns))
    y = x[:, :5] @ np.array([2, -1.5, 1, 0.7, 0.4]) + rng.normal(size=n)

    def log_density(p):
        scale = 0.01 * jnp.exp(p["log_global"] + p["log_local"])
        beta = p["z"] * scale / jnp.sqrt(1 + scale**2 / 4)
        prior = (
            half_cauchy(p["log_global"])
            + half_cauchy(p["log_local"])
            + normal(p["z"])
            + half_normal(p["log_sd"], 2)
        )
        return prior + normal(y, x @ beta, jnp.exp(p["log_sd"]))

    return log_density, {
        "log_global": 0.0,
        "log_sd": 0.0,
        "log_local": np.zeros(columns),
        "z": np.zeros(columns),
    }


def nested(rng, size):
    """Pupils in classes in schools, with heavy-tailed noise and three predictors."""
    schools, classes, n = int(100 * size), int(900 * size), int(4500 * size)
    school, room = rng.integers(schools, size=classes), rng.integers(classes, size=n)
    x, levels = rng.normal(size=(n, 3)), rng.normal(0, 0.5, schools)[school] + rng.normal(0, 0.25, classes)
    y = 10 + levels[room] + x @ np.array([0.5, -0.2, 0]) + rng.standard_t(4, n)

    def log_density(p):
        s = jnp.exp(p["log_sd"])
        prior = half_normal(p["log_sd"]) + normal(p["mean"], 0, 20) + normal(p["slopes"])
        groups = normal(p["school"], p["mean"], s[0]) + normal(p["class"], p["school"][school], s[1])
        return prior + groups + student.logpdf(y, 4, p["class"][room] + x @ p["slopes"], s[2]).sum()

    sizes = {"mean": (), "log_sd": 3, "slopes": 3, "school": schools, "class": classes}
    return log_density, {name: np.zeros(shape) for name, shape in sizes.items()}


def trend(rng, size):
    """Daily counts, with a second-order random walk and a weekly pattern."""
    n = int(1000 * size)
    day = np.arange(n)
    y = rng.poisson(np.exp(2 + np.sin(day / 40) + 0.5 * np.cos(day / 17) + 0.2 * (day % 7 > 4)))

    def log_density(p):
        curve = normal(p["curve"][:2], 0, 5) + normal(jnp.diff(p["curve"], 2), 0, jnp.exp(p["log_sd"]))
        prior = half_normal(p["log_sd"], 0.1) + normal(p["weekday"], 0, 0.5)
        return prior + curve + poisson(y, p["curve"] + p["weekday"][day % 7])

    return log_density, {"log_sd": 0.0, "weekday": np.zeros(7), "curve": np.zeros(n)}


def league(rng, size):
    """Wins and losses of 20 teams whose strengths drift from season to season."""
    teams, seasons, n = 20, int(50 * size), int(8000 * size)
    strength = np.cumsum(rng.normal(0, 0.15, (seasons, teams)), 0)
    when, home = rng.integers(seasons, size=n), rng.integers(teams, size=n)
    away = (home + rng.integers(1, teams, n)) % teams
    y = 1.0 * (rng.logistic(size=n) < 0.3 + strength[when, home] - strength[when, away])

    def log_density(p):
        s = p["strength"]
        drift = normal(s[0]) + normal(jnp.diff(s, axis=0), 0, jnp.exp(p["log_sd"]))
        prior = half_normal(p["log_sd"]) + normal(p["advantage"])
        return prior + drift + bernoulli(y, p["advantage"] + s[when, home] - s[when, away])

    return log_density, {"log_sd": 0.0, "advantage": 0.0, "strength": np.zeros((seasons, teams))}


def districts(rng, size):
    """Binomial counts on an irregular map, with a spatial and an independent effect in each district."""
    n = int(500 * size)
    places, trials = rng.random((n, 2)), rng.integers(20, 200, n)
    first, second = np.unique(
        np.sort(Delaunay(places).simplices[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)), axis=0
    ).T
    y = rng.binomial(trials, expit(np.sin(6 * places[:, 0]) * places[:, 1] - 1 + rng.normal(0, 0.2, n)))

    def log_density(p):
        s, u = jnp.exp(p["log_sd"]), p["spatial"]
        spatial = -0.5 * jnp.sum((u[first] - u[second]) ** 2) / s[0] ** 2 - (n - 1) * p["log_sd"][0]
        prior = half_normal(p["log_sd"]) + normal(p["mean"], 0, 3) + normal(u.sum(), 0, 0.001 * n)
        logit = p["mean"] + u + p["own"]
        return (
            prior + spatial + normal(p["own"], 0, s[1]) + jnp.sum(y * logit - trials * jax.nn.softplus(logit))
        )

    return log_density, {"log_sd": np.zeros(2), "mean": 0.0, "spatial": np.zeros(n), "own": np.zeros(n)}


MODELS = {
    build.__name__: build
    for build in (
        crossed,
        slopes,
        level,
        volatility,
        disease_map,
        horseshoe,
        nested,
        trend,
        league,
        districts,
    )
}

"""Six common model families on seeded, simulated data. Enable float64 before calling one.

Each builder returns the dimension, the log density of a flat unconstrained vector, and the quantities to
check. Their reference moments are in references.json, which references.py writes.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid
from jax.scipy.stats import cauchy, norm
from scipy.special import expit


def bernoulli(outcomes, logits):
    return log_sigmoid(np.where(outcomes, 1.0, -1.0) * logits).sum()


def half_normal(logs, scale=1.0):
    """The log density of the logs of half-normal numbers."""
    return jnp.sum(norm.logpdf(jnp.exp(logs), 0, scale) + logs)


def volatility(days=200):
    """Returns whose log variance is an autoregression, written in its shocks."""
    rng = np.random.default_rng(1)

    def report(x):
        level, memory, spread = x[0], jnp.tanh(x[1]), jnp.exp(x[2])
        first = spread * x[3] * jnp.cosh(x[1])
        later = jax.lax.scan(lambda h, shock: (memory * h + shock,) * 2, first, spread * x[4:])[1]
        return jnp.hstack([level, memory, spread, level + first, level + later])

    truth = report(jnp.hstack([-1.0, np.arctanh(0.95), np.log(0.25), rng.normal(size=days)]))
    returns = np.exp(np.asarray(truth[3:]) / 2) * rng.normal(size=days)

    def log_density(x):
        v = report(x)
        prior = cauchy.logpdf(x[0], 0, 10) + 20 * log_sigmoid(2 * x[1]) + 1.5 * log_sigmoid(-2 * x[1])
        prior += half_normal(x[2]) + norm.logpdf(x[3:]).sum()
        return prior - 0.5 * jnp.sum(v[3:] + returns**2 * jnp.exp(-v[3:]))

    return days + 3, log_density, report


def item_response(students=100, items=20):
    """Each item has a difficulty and a discrimination, from populations of unknown spread."""
    rng = np.random.default_rng(2)
    gaps = rng.normal(size=(students, 1)) - rng.normal(0.3, 1, items)
    right = rng.random((students, items)) < expit(rng.lognormal(0, 0.4, items) * gaps)

    def report(x):
        spreads, (steep, hard) = jnp.exp(x[1:3]), x[3 : 3 + 2 * items].reshape(2, items)
        return jnp.hstack(
            [x[0], spreads, jnp.exp(spreads[0] * steep), x[0] + spreads[1] * hard, x[-students:]]
        )

    def log_density(x):
        steep, hard = report(x)[3 : 3 + 2 * items].reshape(2, items)
        prior = norm.logpdf(x[0], 0, 5) + half_normal(x[1:3], 2) + norm.logpdf(x[3:]).sum()
        return prior + bernoulli(right, steep * (x[-students:, None] - hard))

    return 3 + 2 * items + students, log_density, report


def varying_slopes(groups=40, rows=600):
    """A regression whose groups, of very unequal sizes, have correlated intercepts and slopes."""
    rng = np.random.default_rng(3)
    group = rng.choice(groups, rows, p=rng.dirichlet(np.ones(groups)))
    dose, age = rng.normal(1, 1, rows), rng.normal(45, 12, rows)
    effects = rng.multivariate_normal([1.5, -0.7], [[0.36, 0.09], [0.09, 0.09]], groups)[group]
    response = effects[:, 0] + effects[:, 1] * dose + 0.02 * age + rng.normal(0, 0.8, rows)

    def report(x):
        spreads, correlation, (first, second) = jnp.exp(x[3:6]), jnp.tanh(x[6]), x[7:].reshape(2, groups)
        slopes = x[1] + spreads[1] * (correlation * first + second / jnp.cosh(x[6]))
        return jnp.hstack([x[:3], spreads, correlation, x[0] + spreads[0] * first, slopes])

    def log_density(x):
        v = report(x)
        intercepts, slopes = v[7:].reshape(2, groups)
        prior = norm.logpdf(x[:3], 0, 5).sum() + half_normal(x[3:6]) + 2 * jnp.log1p(-(v[6] ** 2))
        fit = norm.logpdf(response, intercepts[group] + slopes[group] * dose + x[2] * age, v[5])
        return prior + norm.logpdf(x[7:]).sum() + fit.sum()

    return 7 + 2 * groups, log_density, report


def sparse_logistic(rows=300, columns=20):
    """Each weight is a normal number times a local and a global scale, both Gamma(1/2, 1/2)."""
    rng = np.random.default_rng(4)
    design = 0.9 * rng.normal(size=(rows, columns)) + 0.45 * rng.normal(size=(rows, 1))
    outcomes = rng.random(rows) < expit(design[:, :4] @ [1.5, -1.0, 0.6, 0.3])

    def report(x):
        return jnp.hstack([jnp.exp(x[-1] + x[columns:-1]) * x[:columns], x[columns:]])

    def log_density(x):
        prior = norm.logpdf(x[:columns]).sum() + 0.5 * jnp.sum(x[columns:] - jnp.exp(x[columns:]))
        return prior + bernoulli(outcomes, design @ report(x)[:columns])

    return 2 * columns + 1, log_density, report


def epidemic(days=30):
    """Daily counts of the sick, from a susceptible-infected-recovered ODE solved by Runge-Kutta."""
    rng = np.random.default_rng(5)

    def log_sick(x):
        contact, recovery = jnp.exp(x[:2])

        def slope(logs):
            healthy, sick = jnp.exp(logs)
            return jnp.stack([-contact * sick, contact * healthy - recovery])

        def day(logs, _):
            a = slope(logs)
            b = slope(logs + a / 2)
            c = slope(logs + b / 2)
            logs += (a + 2 * b + 2 * c + slope(logs + c)) / 6
            return logs, logs[1]

        start = jnp.stack([log_sigmoid(-x[2]), log_sigmoid(x[2])])
        return np.log(1000) + log_sigmoid(x[3]) + jax.lax.scan(day, start, length=days)[1]

    counts = rng.poisson(np.exp(log_sick(jnp.array([np.log(0.7), np.log(0.2), -5.0, 0.0]))))

    def log_density(x):
        prior = norm.logpdf(x, np.array([-0.5, -1.5, -4, 0]), np.array([0.5, 0.5, 1.5, 1])).sum()
        rates = log_sick(x)
        return prior + jnp.sum(counts * rates - jnp.exp(rates))

    return 4, log_density, lambda x: jnp.hstack([jnp.exp(x[:2]), jax.nn.sigmoid(x[2:])])


def neural_network(rows=50, hidden=6):
    """A regression on two inputs through one tanh layer. Its weights and five predictions are checked."""
    rng = np.random.default_rng(6)
    inputs, unseen = rng.normal(size=(rows, 2)), rng.normal(size=(5, 2))
    response = np.sin(inputs[:, 0]) + 0.5 * np.abs(inputs[:, 1]) + rng.normal(0, 0.4, rows)

    def predict(x, at):
        layers = x[2:].reshape(4, hidden)
        return x[1] + jnp.tanh(at @ layers[:2] + layers[2]) @ layers[3] / np.sqrt(hidden)

    def log_density(x):
        prior = half_normal(x[0]) + norm.logpdf(x[1:]).sum()
        return prior + norm.logpdf(response, predict(x, inputs), jnp.exp(x[0])).sum()

    return 2 + 4 * hidden, log_density, lambda x: jnp.hstack([x, predict(x, unseen)])


SIMULATED = (volatility, item_response, varying_slopes, sparse_logistic, epidemic, neural_network)

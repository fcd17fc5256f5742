"""Team strengths from simulated scores, and each side's chance of winning a knockout round."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc

rng = np.random.default_rng(0)
planted = rng.normal(0, 0.3, 8)
matches = np.array(8 * list(itertools.combinations(range(8), 2)))


def log_rates(strengths):
    """Of each team's goals against each other team."""
    return 0.3 + strengths[:, None] - strengths


def log_density(strengths, matches, goals):
    rates = log_rates(strengths)[matches, matches[:, ::-1]]
    return jnp.sum(goals * rates - jnp.exp(rates)) - 0.5 * jnp.sum((strengths / 0.3) ** 2)


def champion(key, strengths):
    """Play every match that could arise. Then neighbours meet, and a draw goes to a fair shoot-out."""
    goal_key, coin_key = jax.random.split(key)
    goals = jax.random.poisson(goal_key, jnp.exp(log_rates(strengths)))
    scores, left = goals + jax.random.uniform(coin_key, goals.shape), jnp.arange(8)
    while len(left) > 1:
        home, away = left[::2], left[1::2]
        left = jnp.where(scores[home, away] > scores[away, home], home, away)
    return left[0] == jnp.arange(8)


goals = rng.poisson(np.exp(log_rates(planted)[matches, matches[:, ::-1]]))
result = jaxmc.sample(log_density, np.zeros(8), key=jax.random.key(0), args=(matches, goals), target_ess=8000)
draws = result.draws
chances = jaxmc.predict(champion, draws, key=jax.random.key(1)).mean((0, 1))
true_chances = jaxmc.monte_carlo(
    lambda won: won, lambda key: champion(key, jnp.array(planted)), key=jax.random.key(2), num_draws=20_000
)

# Scores only show differences, so strengths are given relative to the mean team.
relative = draws - draws.mean(-1, keepdims=True)
found, exact = jaxmc.Estimate(relative.mean((0, 1)), relative.std((0, 1))), planted - planted.mean()
print("team  strength        planted   wins the cup  with planted strengths")
for team, row in enumerate(zip(*found, exact, chances, true_chances.value, strict=True)):
    print("{:4}  {:5.2f} +- {:.2f}   {:5.2f}     {:6.1%}        {:6.1%}".format(team, *row))

"""Three moods, as a walk on a graph: the share of days in each, against the stationary law."""

import jax
import numpy as np

import jaxmc

edges = [
    ("glad", "glad", 7),
    ("glad", "calm", 3),
    ("calm", "glad", 3),
    ("calm", "calm", 5),
    ("calm", "cross", 2),
    ("cross", "cross", 6),
    ("cross", "calm", 3),
    ("cross", "glad", 1),
]
chain = jaxmc.MarkovChain.from_graph(edges)

days = chain.simulate("cross", key=jax.random.key(0), num_steps=1000, num_chains=100)
visits = np.asarray(days)[:, chain.mixing_time(1e-6) :, None] == np.arange(3)
found, exact = jaxmc.Estimate(visits.mean((0, 1)), jaxmc.mcse(visits)), chain.stationary()

for mood, value, error, truth in zip(chain.states, *found, exact, strict=True):
    print(f"{mood:6} {value:.4f} +- {error:.4f}, exactly {truth:.4f}")
print(f"The spectral gap is {chain.spectral_gap():.3f}, and the mixing time is {chain.mixing_time()} days.")

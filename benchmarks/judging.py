"""ArviZ as the judge of every sampler's draws, which are shaped (chain, draw, quantity)."""

import arviz

TAILS = 0.05, 0.95
"""Those of Vehtari et al., and of jaxmc. ArviZ's default is 0.11 and 0.89."""


def least_ess(values):
    """The least bulk or tail ESS."""
    return float(min(arviz.ess(values).min(), arviz.ess(values, method="tail", prob=TAILS).min()))

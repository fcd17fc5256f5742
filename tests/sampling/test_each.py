"""`sample_each`: fits that share a batch do not touch each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxmc
from jaxmc.sampling.batch import Batch
from tests.support import assert_follows


def funnel(x, depth, which):
    """A normal at depth 0."""
    log_sd = depth * x[which]
    return -0.5 * x[0] ** 2 - jnp.sum(0.5 * (x[1:] * jnp.exp(-log_sd)) ** 2 + log_sd)


def each(depths, which=(), **options):
    args = [(float(depth), dict(which).get(k, 0)) for k, depth in enumerate(depths)]
    return jaxmc.sample_each(funnel, np.zeros(4), key=jax.random.key(0), args=args, progress=False, **options)


def test_a_hard_fit_leaves_its_batch_and_changes_no_other(monkeypatch):
    left, fit = [], Batch.fit

    def watched(*given):
        results = fit(*given)
        left.extend(k for k, result in enumerate(results) if result is None)
        return results

    easy = each(np.zeros(32), batch_size=32)
    monkeypatch.setattr(Batch, "fit", watched)
    mixed = each(1.5 * (np.arange(32) == 5), batch_size=32)
    assert left == [5] and all(result.converged for result in mixed)
    assert isinstance(mixed[5].kernel, jaxmc.StandardisedHMC)
    assert_follows(mixed[5].draws[..., 0], stats.norm())
    for k in set(range(32)) - {5}:
        np.testing.assert_array_equal(mixed[k].draws, easy[k].draws)
    assert_follows(easy[0].extend(target_ess=10_000, progress=False).draws, stats.norm())


def test_an_index_out_of_range_names_its_fit():
    with pytest.raises(IndexError, match=r"(?s)Index 4.*for args\[2\]"):
        each(np.full(32, 0.1), {2: 4}, batch_size=32)

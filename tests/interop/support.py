"""What is asked of the hierarchical model, whichever library it is written in."""

import arviz
import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

import jaxmc
from tests.interop.models import SOURCES, TOWNS
from tests.support import SIGMAS

NAMES = {"mean", "spread", "noise", "weights", "offset", "level"}


def assert_same_posterior(result, theirs):
    """Means, variances and lower tails agree within the Monte Carlo error of both samplers."""
    assert result.converged and set(result.draws) == NAMES
    for name, ours in result.draws.items():
        both = np.asarray(ours, float), np.asarray(theirs[name], float)
        centre, low = both[0].mean((0, 1)), np.quantile(both[0], 0.1, (0, 1))
        for a, b in (both, [(x - centre) ** 2 for x in both], [x < low[None, None] for x in both]):
            error = np.hypot(jaxmc.mcse(a), jaxmc.mcse(b))
            assert np.all(abs(a.mean((0, 1)) - b.mean((0, 1))) < SIGMAS * error), name


def exact_log_likelihood(draws, data):
    town, sources, readings = data
    centre = draws["level"][..., town] + draws["weights"] @ sources.T
    return stats.norm(centre, draws["noise"][..., None]).logpdf(readings)


def assert_arviz_works(result, data):
    converted = result.to_arviz()
    assert converted.posterior["level"].dims == ("chain", "draw", "town")
    assert list(converted.posterior["source"].values) == SOURCES
    assert converted.log_likelihood["y"].dims == ("chain", "draw", "reading")
    np.testing.assert_array_equal(converted.observed_data["y"], data[2])
    np.testing.assert_allclose(
        converted.log_likelihood["y"], exact_log_likelihood(result.draws, data), atol=1e-4
    )

    table = arviz.summary(converted, var_names=["level"], round_to=5)
    assert abs(table.loc[f"level[{TOWNS[1]}]", "mean"] - result.draws["level"][..., 1].mean()) < 1e-4
    # Six levels, two free weights and the noise, less what the prior pins down.
    assert 6 < arviz.loo(converted)["p"] < 9
    plt.switch_backend("agg")
    plt.close("all")
    arviz.plot_trace(converted.isel(chain=slice(2)), var_names=["spread", "weights"])
    assert any(axes.lines for axes in plt.gcf().axes)
    plt.close("all")

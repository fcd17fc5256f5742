"""Markov chains and Markov chain Monte Carlo on JAX."""

from jaxmc.core.constraints import (
    Constraint,
    correlation_cholesky,
    correlation_matrix,
    covariance_cholesky,
    covariance_matrix,
    interval,
    ordered,
    positive,
    positive_ordered,
    simplex,
)
from jaxmc.core.kernel import Kernel
from jaxmc.core.metrics import DenseMetric, DiagonalMetric, LowRankMetric
from jaxmc.core.posterior import Posterior
from jaxmc.core.run import Trace, run
from jaxmc.core.state import Info, State
from jaxmc.diagnostics.estimators import SamplingWarning, autocorrelation, ebfmi, ess, mcse, nested_rhat, rhat
from jaxmc.finite.backend import AccuracyWarning
from jaxmc.finite.chain import MarkovChain
from jaxmc.finite.evolution import total_variation
from jaxmc.finite.fitting import chapman_kolmogorov
from jaxmc.inference.result import Result
from jaxmc.inference.sample import sample
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.mala import MALA
from jaxmc.kernels.metropolis_hastings import MetropolisHastings
from jaxmc.kernels.random_walk import RandomWalk

__all__ = [
    "HMC",
    "MALA",
    "AccuracyWarning",
    "Constraint",
    "DenseMetric",
    "DiagonalMetric",
    "Info",
    "Kernel",
    "LowRankMetric",
    "MarkovChain",
    "MetropolisHastings",
    "Posterior",
    "RandomWalk",
    "Result",
    "SamplingWarning",
    "State",
    "Trace",
    "autocorrelation",
    "chapman_kolmogorov",
    "correlation_cholesky",
    "correlation_matrix",
    "covariance_cholesky",
    "covariance_matrix",
    "ebfmi",
    "ess",
    "interval",
    "mcse",
    "nested_rhat",
    "ordered",
    "positive",
    "positive_ordered",
    "rhat",
    "run",
    "sample",
    "simplex",
    "total_variation",
]

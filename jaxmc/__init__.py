"""Markov chains and Markov chain Monte Carlo on JAX."""

from importlib import import_module
from types import ModuleType

from jaxmc.adapt.base import Adapter, Phase, Window
from jaxmc.adapt.warmup import warmup
from jaxmc.base.estimate import Estimate
from jaxmc.base.module import static
from jaxmc.base.version import VERSION
from jaxmc.core.constraints import (
    Constraint,
    correlation_cholesky,
    correlation_matrix,
    covariance_cholesky,
    covariance_matrix,
    interval,
    ordered,
    periodic,
    positive,
    positive_ordered,
    simplex,
    sum_to_zero,
    unit_vector,
)
from jaxmc.core.kernel import Kernel
from jaxmc.core.metrics import DenseMetric, DiagonalMetric, LowRankMetric, Metric
from jaxmc.core.per_chain import PerChain
from jaxmc.core.posterior import Posterior
from jaxmc.core.run import Trace, run
from jaxmc.core.state import Info, State
from jaxmc.diagnostics.estimators import SamplingWarning, autocorrelation, ebfmi, ess, mcse, nested_rhat, rhat
from jaxmc.direct.averages import monte_carlo
from jaxmc.direct.importance import importance_sample
from jaxmc.direct.pareto import pareto_smooth
from jaxmc.direct.rejection import rejection_sample
from jaxmc.direct.resampling import predict, resample, thin
from jaxmc.finite.autoregression import rouwenhorst, tauchen
from jaxmc.finite.backend import AccuracyWarning
from jaxmc.finite.chain import MarkovChain
from jaxmc.finite.continuous import ContinuousChain
from jaxmc.finite.evolution import total_variation
from jaxmc.finite.validation import chapman_kolmogorov
from jaxmc.functions.black_box import black_box
from jaxmc.gradients.annealed import AnnealingPath, evidence_bound
from jaxmc.gradients.expectation import expectation, log_normaliser
from jaxmc.gradients.finite_steps import expectation_after
from jaxmc.interop.bambi import sample_bambi
from jaxmc.interop.blackjax import from_blackjax
from jaxmc.interop.numpyro import sample_numpyro
from jaxmc.interop.pymc import sample_pymc
from jaxmc.interop.stan import sample_stan
from jaxmc.kernels.adaptive import Adaptive
from jaxmc.kernels.adaptive_metropolis import AdaptiveMetropolis
from jaxmc.kernels.barker import Barker
from jaxmc.kernels.categorical import BitFlip, Categorical, Informed
from jaxmc.kernels.compositions import Cycle, Mixture
from jaxmc.kernels.gibbs import Gibbs
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.integer_walk import IntegerWalk
from jaxmc.kernels.mala import MALA
from jaxmc.kernels.metropolis_hastings import MetropolisHastings
from jaxmc.kernels.microcanonical import Microcanonical
from jaxmc.kernels.neighbours import Neighbours
from jaxmc.kernels.noisy import Noisy
from jaxmc.kernels.nuts import NUTS
from jaxmc.kernels.random_walk import RandomWalk
from jaxmc.kernels.sgld import SGLD
from jaxmc.kernels.slice import EllipticalSlice, Slice
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.kernels.stretch import Stretch
from jaxmc.kernels.strings import StringEdits
from jaxmc.kernels.swap import Swap
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.kernels.ula import ULA
from jaxmc.mixing.bounds import mixing_time, unbiased
from jaxmc.mixing.coupling import coupled
from jaxmc.mixing.invariance import check_invariance
from jaxmc.mixing.matrix import transition_matrix
from jaxmc.optimise.annealing import anneal
from jaxmc.optimise.modes import find_modes
from jaxmc.sampling.loading import load
from jaxmc.sampling.result import Result
from jaxmc.sampling.sample import sample
from jaxmc.sampling.sample_each import sample_each
from jaxmc.smc.tempering import evidence, update
from jaxmc.storage.codec import StorageError

__version__ = VERSION

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "SGLD",
    "ULA",
    "AccuracyWarning",
    "Adapter",
    "Adaptive",
    "AdaptiveMetropolis",
    "AnnealingPath",
    "Barker",
    "BitFlip",
    "Categorical",
    "Constraint",
    "ContinuousChain",
    "Cycle",
    "DenseMetric",
    "DiagonalMetric",
    "EllipticalSlice",
    "Estimate",
    "Gibbs",
    "Info",
    "Informed",
    "IntegerWalk",
    "Kernel",
    "LowRankMetric",
    "MarkovChain",
    "Metric",
    "MetropolisHastings",
    "Microcanonical",
    "Mixture",
    "Neighbours",
    "Noisy",
    "ParallelTempering",
    "PerChain",
    "Phase",
    "Posterior",
    "RandomWalk",
    "Result",
    "SamplingWarning",
    "Slice",
    "StandardisedHMC",
    "State",
    "StorageError",
    "Stretch",
    "StringEdits",
    "Swap",
    "Trace",
    "Window",
    "anneal",
    "autocorrelation",
    "black_box",
    "chapman_kolmogorov",
    "check_invariance",
    "correlation_cholesky",
    "correlation_matrix",
    "coupled",
    "covariance_cholesky",
    "covariance_matrix",
    "ebfmi",
    "ess",
    "evidence",
    "evidence_bound",
    "expectation",
    "expectation_after",
    "find_modes",
    "from_blackjax",
    "importance_sample",
    "interval",
    "load",
    "log_normaliser",
    "mcse",
    "mixing_time",
    "monte_carlo",
    "nested_rhat",
    "ordered",
    "pareto_smooth",
    "periodic",
    "positive",
    "positive_ordered",
    "predict",
    "rejection_sample",
    "resample",
    "rhat",
    "rouwenhorst",
    "run",
    "sample",
    "sample_bambi",
    "sample_each",
    "sample_numpyro",
    "sample_pymc",
    "sample_stan",
    "simplex",
    "static",
    "sum_to_zero",
    "tauchen",
    "thin",
    "total_variation",
    "transition_matrix",
    "unbiased",
    "unit_vector",
    "update",
    "warmup",
]


def __getattr__(name: str) -> ModuleType:
    """`jaxmc.plot` needs matplotlib, so it is imported on first use."""
    if name != "plot":
        raise AttributeError(f"module 'jaxmc' has no attribute {name!r}")
    return import_module("jaxmc.plot")

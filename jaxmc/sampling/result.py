"""What `sample` returns."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxmc.base.estimate import Estimate
from jaxmc.base.module import PyTree
from jaxmc.core.constraints import Constraint, centred_angles, periodic
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import Info, State
from jaxmc.diagnostics.estimators import SamplingWarning
from jaxmc.functions.precision import working_in
from jaxmc.gradients.sensitivity import posterior_sensitivity
from jaxmc.results.coordinates import named_leaves
from jaxmc.results.summary import QUANTILES, Summary
from jaxmc.results.verdict import Problem
from jaxmc.sampling import export, extension, predictive
from jaxmc.sampling.stopping import angles_of
from jaxmc.storage import archive, pickling
from jaxmc.storage.codec import Missing


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Draws from a target, with the verdict on them. Arrays are NumPy arrays on the host.

    Attributes:
        draws: A pytree like `init`, or like what `record` returns. Leaves are shaped (chain, draw, ...).
        problems: What is wrong, each with its cause and remedy.
        log_density: At each draw, with the log Jacobian of any constraints. Shaped (chain, draw).
        info: What happened on the way to each draw. Leaves are shaped (chain, draw).
        kernel: The tuned kernel that made every draw.
        state: The last state of each chain. `run(result.kernel, result.state, ...)` goes on from it.
        superchains: For each chain, the start that it came from.
        thin: Steps for each draw.
        num_warmup: Steps that each chain took before the first one kept.
        num_evaluations: Evaluations of the log density in the moves of all chains, warm-up included.
        notes: What `sample` changed by itself to get this result, and why.
        record: What `sample` was given.
        words: Raw random key data for each group of chains, for `extend`.
        annotations: What a model from another library knows besides, such as coordinates and observed data.
        doubts, improper: What warm-up found far from its draws. A longer run is checked against them too.

    >>> result = jaxmc.sample(lambda x: -0.5 * x @ x, np.zeros(2), key=jax.random.key(0), progress=False)
    >>> result.converged, result.draws.shape[2:]
    (True, (2,))
    """

    draws: PyTree
    problems: list[Problem]
    log_density: np.ndarray
    info: Info
    kernel: Kernel
    state: State
    superchains: np.ndarray
    thin: int
    num_warmup: int
    num_evaluations: int
    notes: list[str]
    record: Callable[[PyTree], PyTree] | None
    words: np.ndarray
    annotations: dict[str, Any] = field(default_factory=dict)
    doubts: tuple[Any, ...] = ()
    improper: str = ""

    @property
    def converged(self) -> bool:
        """Whether every check passed. No check can see a peak that no chain came near."""
        return not self.problems

    @property
    def blobs(self) -> PyTree:
        """The extra outputs of a `black_box` with blobs=True, shaped (chain, draw, ...). Otherwise None."""
        return self.annotations.get("blobs")

    def summary(
        self,
        names: str | Iterable[str] | None = None,
        *,
        quantiles: Sequence[float] = QUANTILES,
        max_rows: int | Literal["auto"] | None = "auto",
        show: bool = True,
    ) -> Summary:
        """Print a table of estimates and diagnostics (Vehtari et al., 2021), and return its columns.

        An angle is taken within half a turn of its circular mean, so its quantiles may lie beyond its bounds.

        Args:
            names: The rows to have: whole arrays, entries such as "beta[2]" or "level[York]", or slices such
                as "beta[:3]". By default all.
            quantiles: Probabilities, each of which gets a column.
            max_rows: The most to print. Long arrays are cut short first, and one row gives the worst
                diagnostics of the entries that are left out. By default, a table of over 100 rows shows 5
                entries of each array. The columns that are returned hold every row.
            show: Whether to print.

        >>> result = jaxmc.sample(lambda x: -0.5 * x @ x, np.zeros(5), key=jax.random.key(0), progress=False)
        >>> table = result.summary("x[:2]", quantiles=[0.025, 0.975], show=False)
        >>> table.names, list(table)[:4]
        (['x[0]', 'x[1]'], ['mean', 'sd', '2.5%', '97.5%'])
        """
        footer = "\n".join([self._headline(), *(f"- {line}" for line in [*self.problems, *self.notes])])
        summary = Summary(
            centred_angles(self._angles(), self.draws),
            self.log_density.shape[1],
            footer,
            max_rows,
            self.annotations,
            names,
            quantiles,
        )
        if show:
            print(summary)
        return summary

    def _angles(self) -> Sequence[Constraint | None]:
        """The constraint of each leaf of the draws, if any is periodic."""
        if names := self.annotations.get("angles"):
            return [
                periodic(-np.pi, np.pi) if name in names else None for name, _ in named_leaves(self.draws)
            ]
        return angles_of(self.kernel, self.draws, self.record)

    def sensitivity(
        self, to: Any = None, *, at: PyTree = None, of: Callable[[PyTree], PyTree] | None = None
    ) -> Estimate:
        """How each posterior mean moves with each setting, without refitting, laid out as a Jacobian.

        Args:
            to: The settings. By default all real arrays in `args`, or the index of one argument. For a
                `Posterior`, "observations" means a weight on each term of the likelihood, and "prior" one on
                each term of the prior. Or a function `to(position, settings)`: the part of the log density
                that depends on other settings.
            at: For such a function, the settings that the draws were made with.
            of: Take the means of `of(position)`, in place of the position's.

        >>> log_density = lambda x, centre: -0.5 * (x - centre) ** 2
        >>> result = jaxmc.sample(log_density, 0.0, key=jax.random.key(0), args=(3.0,), progress=False)
        >>> round(float(result.sensitivity(0).value))
        1
        """
        if self.record is not None:
            raise ValueError(
                "Sensitivities need whole positions. Sample without record=, and pass that as of=."
            )
        with self.precision():
            if not callable(to):
                extension.checked_states(self)
            return posterior_sensitivity(self.kernel, self.draws, to, at, of)

    def extend(
        self,
        num_draws: int | None = None,
        *,
        target_ess: float | None = None,
        max_seconds: float | None = None,
        spill: str | os.PathLike[str] | None = None,
        progress: bool = True,
    ) -> "Result":
        """A longer result, checked afresh: with `num_draws` more of each chain, or `target_ess` in all.

        The new draws are those that a longer run of the same kernel would have made.

        >>> result = jaxmc.sample(lambda x: -0.5 * x**2, 0.0, key=jax.random.key(0), progress=False)
        >>> result.extend(100, progress=False).draws.shape[1] - result.draws.shape[1]
        100
        """
        return extension.extend(self, num_draws, target_ess, max_seconds, spill, progress)._announced()

    def prior_predictive(
        self, simulate: Callable[..., PyTree] | None = None, *, key: Any = None, num_draws: int | None = None
    ) -> dict[str, np.ndarray]:
        """Draws of all the model's variables, given no observation, shaped (1, draw, ...). By default 1,000.

        The result keeps them, for `to_arviz` and `save`. With no arguments, those that it has are returned.

        Args:
            simulate: For a plain log density: `simulate(key, *args)` draws parameters, and returns data.
            key: By default one that comes from the key of the run.

        >>> result = jaxmc.sample(lambda x: -0.5 * x**2, 0.0, key=jax.random.key(0), progress=False)
        >>> result.prior_predictive(lambda key: {"y": jax.random.normal(key, (3,))})["y"].shape
        (1, 1000, 3)
        """
        return predictive.prior_predictive(self, simulate, key, num_draws)

    def posterior_predictive(
        self, *args: Any, key: Any = None, model_kwargs: Mapping[str, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """The observations, drawn again at each draw (Gelman, Meng and Stern, 1996).

        The result keeps them, for `to_arviz` and `save`: as `predictions` if they are for new data. On a
        loaded result, a call with no arguments returns those that it has.

        Args:
            args, model_kwargs: New data: the arguments of a NumPyro model, or a table for a Bambi one. PyMC's
                are set with `pymc.set_data`. For a plain log density: `simulate(key, draw, *args)`, then any
                new args.
            key: By default one that comes from the key of the run.

        >>> result = jaxmc.sample(lambda x: -0.5 * x**2, 0.0, key=jax.random.key(0), progress=False)
        >>> simulate = lambda key, x: {"y": x + jax.random.normal(key, (3,))}
        >>> result.posterior_predictive(simulate)["y"].shape[2:]
        (3,)
        """
        return predictive.posterior_predictive(self, args, key, model_kwargs)

    def log_likelihood(self, function: Callable[..., PyTree] | None = None) -> dict[str, np.ndarray]:
        """Each observation's log likelihood at each draw, for `arviz.loo` (Vehtari, Gelman and Gabry, 2017).

        The result keeps them, for `to_arviz` and `save`.

        Args:
            function: `function(draw, *args)` returns the terms. A NumPyro, PyMC or Bambi model needs none,
                nor does a `Posterior` whose likelihood returns them.

        >>> y = np.array([0.3, -1.2, 0.8])
        >>> terms = lambda x: jax.scipy.stats.norm.logpdf(y, x)
        >>> result = jaxmc.sample(lambda x: terms(x).sum(), 0.0, key=jax.random.key(0), progress=False)
        >>> result.log_likelihood(terms)["observed"].shape[2:]
        (3,)
        """
        terms = predictive.groups(self)["log_likelihood"] = predictive.log_likelihood(self, function)
        return dict(terms)

    def save(self, path: str | os.PathLike[str], *, log_likelihood: bool = True) -> None:
        """Write all but the functions and `args` to a .npz archive, for `jaxmc.load`.

        Args:
            log_likelihood: Whether to work out a model's pointwise log likelihood, and store it too.

        >>> import tempfile
        >>> result = jaxmc.sample(lambda x: -0.5 * x**2, 0.0, key=jax.random.key(0), progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/fit.npz")
        ...     jaxmc.load(f"{folder}/fit.npz").converged
        True
        """
        archive.save(Path(path), self._detached(log_likelihood)._stored(slice(None)))

    def _detached(self, log_likelihood: bool = True) -> "Result":
        """With what the model's functions would give, in place of those functions."""
        groups = {name: each for name, each in predictive.groups(self).items() if name != "log_likelihood"}
        try:
            if log_likelihood and {"log_likelihood"} & {*self.annotations, *predictive.groups(self)}:
                groups["log_likelihood"] = predictive.log_likelihood(self, None)
        except MemoryError:
            warnings.warn(
                "The pointwise log likelihood does not fit in memory, so it is left out.", stacklevel=3
            )
        return replace(self, annotations=self._plain_annotations() | {"groups": groups})

    def _plain_annotations(self) -> dict[str, Any]:
        return {name: each for name, each in self.annotations.items() if not callable(each)}

    def __reduce__(self) -> tuple[Any, ...]:
        """Functions come along if they can be pickled. Otherwise it is like a result that was loaded."""
        fields = dict(vars(self._detached()))
        code = fields.pop("kernel"), fields.pop("record")
        fields["state"] = jax.device_get(self.state)
        return _unpickled, (fields, pickling.packed(code, (self.kernel.replace(args=()), self.record)))

    def __copy__(self) -> "Result":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Result":
        """Functions are shared. Without this, a copy would be a pickle's, and would lose the model."""
        plain = {name: each for name, each in vars(self).items() if name not in ("kernel", "record")}
        fields: dict[str, Any] = copy.deepcopy(plain | {"annotations": self._plain_annotations()}, memo)
        fields["annotations"] = self.annotations | fields["annotations"]
        return replace(self, **fields)

    def _without_draws(self) -> PyTree:
        """What `save` writes, with no draws in it."""
        return self._stored(slice(0))

    def precision(self) -> AbstractContextManager[None]:
        """A context in which JAX computes as it did for these draws."""
        return working_in(self.log_density.dtype)

    def _announced(self) -> "Result":
        """This result, once its problems have been raised as warnings."""
        for problem in self.problems:
            warnings.warn(problem, SamplingWarning, stacklevel=3)
        for note in self.notes:
            if isinstance(note, Problem):
                warnings.warn(note, UserWarning, stacklevel=3)
        return self

    def _stored(self, kept: slice) -> PyTree:
        rest = vars(self) | {
            "kernel": self.kernel.replace(args=()),
            "problems": [[problem.kind, problem] for problem in self.problems],
            "annotations": self._plain_annotations(),
        }
        per_draw = tuple(map(rest.pop, ("draws", "log_density", "info")))
        return jax.tree.map(lambda leaf: leaf[:, kept], per_draw), rest

    @property
    def has_target(self) -> bool:
        """Whether the draws are whole positions, and the log density is at hand. A file does not hold it."""
        density = self.kernel.log_density
        return self.record is None and not isinstance(getattr(density, "log_likelihood", density), Missing)

    to_arviz = export.to_arviz
    _repr_html_ = export.result_html

    def __repr__(self) -> str:
        return f"<Result: {self._headline()}>"

    def _headline(self) -> str:
        chains, draws = self.log_density.shape
        return (
            f"{'Converged' if self.converged else 'NOT CONVERGED'}. {chains:,} chains of {draws:,} draws by "
            f"{type(self.kernel).__name__}, acceptance rate {np.mean(self.info.acceptance_rate):.2f}, "
            f"{np.sum(self.info.diverging):,} divergences."
        )


def _unpickled(fields: dict[str, Any], code: pickling.Packed) -> Result:
    with working_in(fields["log_density"].dtype):  # Or JAX would narrow the kernel's arrays.
        kernel, record = pickling.unpacked(code)
    return Result(**fields, kernel=kernel, record=record)

"""A run with one kernel: warm-up, then sampling, then a look for remedies if it has failed."""

from typing import Any

import jax
import numpy as np

from jaxmc.core.composite import with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.core.tracing import Trial
from jaxmc.kernels.field import Field
from jaxmc.results.verdict import UNCHECKED, Evidence, broken_gradients
from jaxmc.sampling import fallbacks
from jaxmc.sampling.engine import ENDED, SAMPLING, WARMING, Run
from jaxmc.sampling.refitting import FieldTuning
from jaxmc.sampling.request import Request, Resources
from jaxmc.sampling.result import Result
from jaxmc.sampling.stopping import Sampling
from jaxmc.sampling.tuning import Tuning

RETRIES = 4
"""How often draws that show the step to be too large are counted as more warm-up, and the step is cut."""


class Attempt:
    """Holds the latest `run`. Each call of `advance` takes about a second at most, and replaces it whole."""

    def __init__(self, request: Request, resources: Resources, tried: Trial) -> None:
        self.request, self._resources = request, resources
        resources.progress.compiling(request.notes[-1] if request.notes else "")
        self._tuning = (FieldTuning if request.carried_into(Field) else Tuning)(request, resources, tried)
        self._engine, self.can_change = self._tuning.engine, self._tuning.can_change
        self._final: Result | None = None
        self._now: tuple[Run, Sampling | None] = self._tuning.first, None
        resources.progress.warming_up(request.num_warmup)

    @property
    def run(self) -> Run:
        return self._now[0]

    def advance(self) -> None:
        """A window of warm-up, some draws, or a check of them."""
        run, sampling = self._now
        if sampling is None:
            run = self._tuning.advance(run)
            self._now = self._begun(run) if run.stage == SAMPLING else (run, None)
            return
        later = sampling.advance(run, may_retry=self.request.num_warmup is None and run.retries < RETRIES)
        self._now = self._begun(run._replace(retries=run.retries + 1)) if later is None else (later, sampling)

    def result(self) -> Result | None:
        """The draws so far, if there are any. Unless the run has ended, they are marked as unchecked."""
        run, sampling = self._now
        if sampling is None or not run.done:
            return None
        if self._final is None or run.stage != ENDED:
            evidence = sampling.evidence if run.stage == ENDED else sampling.so_far(run)
            run, engine = run._replace(states=self._engine.backend.fetch(run.states)), self._engine
            made = result_of(self.request, evidence, run, engine.layout.superchains, engine.words)
            self._final = made if run.stage == ENDED else None
            return made
        return self._final

    def remedies(self) -> list[fallbacks.Remedy]:
        """What to try next, now that the run is over."""
        (run, sampling), result, request = self._now, self.result(), self.request
        if sampling is None or result is None:
            return list(run.remedies)
        kinds = {problem.kind for problem in result.problems}
        if "missing" in kinds and run.remedies:
            return list(run.remedies)
        if {"time", "improper"} & kinds or not (
            request.automatic and request.is_warm and kinds & fallbacks.CURABLE
        ):
            return []
        run, window = self._engine.watch(sampling.moves, run, fallbacks.EXAMINED, self._course().thin)
        # In a run whose length the user set, a poor R-hat may only show that it is short.
        kinds = {
            "slow" if kind == "rhat" and request.num_draws else kind for kind in kinds & fallbacks.CURABLE
        }
        kinds |= fallbacks.signs(sampling.moves, *fallbacks.strain(window, len(window.points)))
        return fallbacks.remedies(request, self._engine, sampling.moves, window, run.states, kinds)

    def saved(self) -> dict[str, Any]:
        """The run as plain data. One that has ended is resumed from just before its last check."""
        run = self.run._replace(stage=SAMPLING) if self.run.stage == ENDED else self.run
        arrays = jax.tree.leaves(self._engine.backend.fetch(run[:2]))
        return run._asdict() | {"states": arrays, "warmup": None, "words": self._engine.words}

    def resume(self, saved: dict[str, Any], draws: Any) -> None:
        """Go on from what `saved` returned, and the leaves of the draws so far."""
        saved, (states, warmup, *_) = dict(saved), self.run
        assert warmup is not None
        del saved["words"]
        like = states, warmup if saved["stage"] == WARMING else warmup._replace(history=None)  # type: ignore[arg-type]
        saved["states"], saved["warmup"] = jax.tree.unflatten(jax.tree.structure(like), saved["states"])
        self._now = (run := Run(**saved)), None
        if run.stage == SAMPLING:
            known = (
                jax.tree.unflatten(jax.tree.structure(self._engine.no_draws()), draws) if run.done else None
            )
            sampling = self._sampling(run)
            self._now = sampling.begin(run, known), sampling

    def _course(self) -> Any:
        return self._engine.backend.fetch(self.run.warmup.course)  # type: ignore[union-attr]

    def _sampling(self, run: Run) -> Sampling:
        moves, request = self._tuning.kernel(run), self.request
        return Sampling(self._engine, moves, self._resources, request.target_ess, request.num_draws)

    def _begun(self, run: Run) -> tuple[Run, Sampling]:
        """All the steps so far become warm-up."""
        sampling, backend, course = self._sampling(run), self._engine.backend, self._course()
        states = backend.call(end_warmup, sampling.moves, run.states)
        run = run._replace(states=states, num_warmup=run.steps, done=0, first=0, wanted=0)
        return sampling.begin(run, None, course.autocorrelation_time * course.thin / run.thin), sampling


def end_warmup(kernel: Kernel, states: State) -> State:
    """`Kernel.end_warmup`, in the kind of array that the states are."""
    ended = kernel.end_warmup(states)
    return (
        jax.device_get(ended) if ended is not states and isinstance(states.log_density, np.ndarray) else ended
    )


def result_of(
    request: Request, evidence: Evidence, run: Run, superchains: np.ndarray, words: np.ndarray
) -> Result:
    """With its verdict, if the run has ended. The states are on the host."""
    ended = run.stage == ENDED
    note = broken_gradients(evidence.kernel, run.states) if ended else None
    return Result(
        draws=evidence.draws.values,
        problems=list(evidence.problems(run.states)) if ended else [UNCHECKED],
        log_density=evidence.draws.log_density,
        info=evidence.draws.info,
        kernel=with_target(evidence.kernel, request.kernel),
        state=run.states,
        superchains=superchains,
        thin=run.thin,
        num_warmup=run.num_warmup,
        num_evaluations=run.evaluations,
        notes=[*request.notes, *filter(None, [note])],
        record=request.record,
        words=words,
        doubts=run.doubts,
        improper=run.improper,
    )

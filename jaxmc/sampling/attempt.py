"""The stages of a run with one kernel, in order."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import import_module

import jax
import numpy as np

from jaxmc.base.arguments import tree_size
from jaxmc.base.memory import check_draws_fit
from jaxmc.base.module import Held
from jaxmc.core.state import State
from jaxmc.core.tracing import trial
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.kernels.tempering import ParallelTempering
from jaxmc.old.tuner import Tuner, can_diverge, with_tunable_metric
from jaxmc.old.window import Window, concatenate
from jaxmc.results.verdict import UNCHECKED, Evidence, Problem, broken_gradients
from jaxmc.sampling import escalation, scouts
from jaxmc.sampling.collect import Plan, collect
from jaxmc.sampling.ensemble import Ensemble
from jaxmc.sampling.layout import choose_layout
from jaxmc.sampling.request import Request, Resources
from jaxmc.sampling.result import Result
from jaxmc.sampling.starts import disperse, free_shapes, start_shapes, states_at
from jaxmc.sampling.warmup import Warmup
from jaxmc.storage.journal import Checkpoint

RETRIES = 3
"""How often draws that show the step to be too large are counted as more warm-up, and the step is cut."""

EXAMINED = 64
"""The draws from which a failed run is diagnosed."""

LEAST_WARMUP = 100
"""After fewer steps than this, any target may look hard."""

CURABLE = {"divergences", "ebfmi", "stuck", "rhat"}
"""The problems that another kernel may mend. Too small an ESS alone only shows a short run."""


class Attempt:
    """One run. It ends early once it is clear that another request would do better.

    Attributes:
        result: Its draws, if it got as far as any.
        chunks: Those of the journal that hold them.
        remedies: The requests to try next.
    """

    def __init__(self, request: Request, resources: Resources) -> None:
        self.request, self.resources = request, resources
        self.result: Result | None = None
        self.chunks, self.remedies = range(0), list[Request]()
        self._examined: set[str] = set()

    def run(self) -> None:
        """Start, warm up, draw and check."""
        request, resources = self.request, self.resources
        init, self._trial = request.init, trial(request.kernel, request.init, request.record)
        if not resources.journal.position and not request.notes:
            resources.journal.confirm(
                f"log_density or record (under jax {jax.__version__})", self._trial.identity
            )
            resources.journal.align(resources.runner.agree)
        kernel = request.kernel.replace(args=resources.runner.place(Held(request.kernel.args)).value)
        free, version = free_shapes(kernel, init), self._trial.version
        layout = choose_layout(
            tree_size(free),
            self._trial,
            request.num_chains,
            request.target_ess,
            kernel.ensemble,
            resources.runner.num_groups,
        )
        # A run may resume on a machine with other cores.
        layout = layout._replace(
            num_groups=resources.journal.settled(f"groups at {resources.journal.position}", layout.num_groups)
        )
        for_ess = None if request.target_ess is None else math.ceil(request.target_ess / layout.num_chains)
        least = min(n for n in (for_ess, request.num_draws) if n is not None)
        check_draws_fit(self._trial.draw, layout.num_chains, least, resources.spill)

        rng, tuned = np.random.default_rng(request.seed), request.num_warmup != 0
        kernel = with_tunable_metric(kernel, free) if tuned else kernel
        self._ensemble = Ensemble(layout, request.record, version, rng, resources.runner, resources.journal)
        with closing(self._ensemble) as ensemble:
            compiling = ensemble.compile_ahead(kernel, start_shapes(kernel, init, layout, version))
            if resources.runner.num_groups:  # Programs that span devices must start in one order everywhere.
                compiling.result()
            starts = disperse(kernel, init, layout, self._trial, request.record, rng)
            kernel.check(starts.position)
            import_module("scipy.special")  # Tuning needs it, and here it loads while the chunk compiles.
            compiling.result()
            ensemble.states, self._tuner = starts, Tuner(kernel)
            if not tuned or self._warm_up(rng, partial(states_at, kernel, init, layout, version)):
                self._keep_draws()
                self._diagnose()

    def _warm_up(self, rng: np.random.Generator, at: Callable[[np.ndarray], State]) -> bool:
        """Say whether to go on. `at` evaluates flat free points."""
        request, ensemble, progress = self.request, self._ensemble, self.resources.progress
        progress.warming_up(request.num_warmup)
        warmup = Warmup(ensemble, self._tuner, request.num_warmup, rng, progress.advance, self._out_of_time)
        warmup.approach()
        settled = warmup.settle(request.target_ess or 0, self._is_outdone)
        kernel, spread = self._tuner.kernel, self._tuner.spread
        may_scout = request.automatic and request.num_warmup is None and self._trial.fixed_cost
        may_scout &= settled and not self._out_of_time() and ensemble.layout.size <= scouts.MOST_COORDINATES
        if may_scout and isinstance(kernel, HMC) and scouts.scout(ensemble, kernel, spread, at, rng):
            settled = warmup.settle(request.target_ess or 0, self._is_outdone)
        return settled

    def _out_of_time(self) -> bool:
        """Warm-up gets half of a time budget.

        With a checkpoint it is never cut short, since that would change the draws.
        """
        if not isinstance(self.resources.journal, Checkpoint):
            return self.resources.has_spent(0.5)
        if self.resources.has_spent(1):
            raise TimeoutError(
                "max_seconds ran out in warm-up. The checkpoint has it: call sample again to go on."
            )
        return False

    def _is_outdone(self, history: Sequence[Window], slow: bool) -> bool:
        """Whether warm-up, which may be `slow` to settle, already shows that another kernel is needed."""
        request, kernel = self.request, self._tuner.kernel
        if request.patient or not self._is_warm():
            return False
        kinds = escalation.symptoms(kernel, concatenate([window.info for window in history], 0))
        if isinstance(kernel, StandardisedHMC):
            return "long" in kinds
        # The end of the climb lowers E-BFMI too, so a mild sign is checked on new draws.
        if kinds - self._examined == {"strained"} and request.automatic and request.num_warmup is None:
            history = [self._watch(EXAMINED // 2)]
            kinds = escalation.symptoms(kernel, history[0].info)
        # Derivatives are probed once for each symptom. Peaks cost little to look for.
        kinds, self._examined = kinds - self._examined | ({"slow"} if slow else set()), self._examined | kinds
        if not (request.automatic and kinds and self._examine(Window.joined(history), kinds)):
            return False
        # In case they fail. That is no use against peaks, where it might even miss one and pass.
        if not isinstance(self.remedies[0].kernel, ParallelTempering):
            self.remedies.append(request._replace(patient=True))
        return True

    def _is_warm(self) -> bool:
        """Whether warm-up may be long enough for trouble to be the target's fault."""
        return self.request.num_warmup is None or self.request.num_warmup >= LEAST_WARMUP

    def _watch(self, num_draws: int) -> Window:
        still = np.zeros(self._ensemble.num_chains)
        return self._ensemble.explore(self._tuner.kernel, num_draws, self._tuner.thin, still, 0.0)

    def _examine(self, window: Window, kinds: set[str]) -> bool:
        states = self._ensemble.states
        self.remedies = list(
            escalation.remedies(self.request, self._tuner.kernel, window, states, kinds, self._trial.version)
        )
        return bool(self.remedies)

    def _keep_draws(self) -> None:
        request, ensemble, tuner, journal = self.request, self._ensemble, self._tuner, self.resources.journal
        thin = request.thin or (tuner.thin if request.num_draws is None else 1)
        guess = tuner.autocorrelation_time * tuner.thin / thin
        plan = Plan(request.target_ess, request.num_draws, thin, self._trial.draw, guess)
        retries = RETRIES if request.num_warmup is None and can_diverge(tuner.kernel) else 0
        for left in range(retries, -1, -1):
            self._num_warmup, first = ensemble.num_steps, journal.position

            def keep(evidence: Evidence, first: int = first) -> None:
                self.result, self.chunks = self._result(evidence, [UNCHECKED]), range(first, journal.position)
                journal.publish(self.chunks, self.result._without_draws)

            ensemble.states = tuner.kernel.end_warmup(ensemble.states)
            evidence = collect(ensemble, tuner.kernel, plan, self.resources, keep, give_way=left > 0)
            if left == 0 or evidence.mixing is not None or not evidence.steps_too_large():
                break
            tuner.shorten_step()
        self.result = self._result(evidence, list(evidence.problems(ensemble.states)))
        if note := broken_gradients(tuner.kernel, ensemble.states):
            self.result = replace(self.result, notes=[*request.notes, note])

    def _result(self, evidence: Evidence, problems: list[Problem]) -> Result:
        ensemble = self._ensemble
        return Result(
            draws=evidence.draws.values,
            problems=problems,
            log_density=evidence.draws.log_density,
            info=evidence.draws.info,
            kernel=self._tuner.kernel.replace(args=self.request.kernel.args),
            state=ensemble.states,
            superchains=ensemble.layout.superchains,
            thin=evidence.thin,
            num_warmup=self._num_warmup,
            num_evaluations=ensemble.num_evaluations,
            notes=list(self.request.notes),
            record=self.request.record,
            words=ensemble.words,
        )

    def _diagnose(self) -> None:
        """Look for remedies for the result's problems."""
        kinds = {problem.kind for problem in self.result.problems} if self.result else set()
        if "time" in kinds:
            return
        if self.request.automatic and self._is_warm() and kinds & CURABLE:
            window = self._watch(EXAMINED)
            slow = escalation.symptoms(self._tuner.kernel, window.info)
            # In a run whose length the user set, a poor R-hat may only show that it is short.
            kinds = {
                "slow" if kind == "rhat" and self.request.num_draws else kind for kind in kinds & CURABLE
            }
            self._examine(window, kinds | slow)

"""Inspect a warm-up between its windows, and abandon it if another kernel would do better."""

from typing import Any

import numpy as np

from jaxmc.adapt import controller
from jaxmc.adapt.controller import Course
from jaxmc.base.arrays import flatten_chains
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State
from jaxmc.kernels.flow import Flow
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.sampling import auditing, fallbacks, flowing, scouts
from jaxmc.sampling.costs import FIT_SECONDS, Forecast
from jaxmc.sampling.engine import ABANDONED, Run
from jaxmc.sampling.starts import is_valid
from jaxmc.sampling.warming import FIRST_LOOK, LOOK_WHILE_CLIMBING, Warming, warmup_of

REVIEW = 96
"""Most targets settle in fewer draws than this, so one that has not is looked at for a cause."""


class Tuning(Warming):
    """A warm-up that looks for missed mass, the cause of slow mixing, and a map that repays its cost."""

    def advance(self, run: Run) -> Run:
        """Any inspections that are due, and then a window of draws or the end of warm-up."""
        course: Course = self.engine.backend.fetch(warmup_of(run).course)
        if run.steps >= self.schedule.num_steps:
            return self._end(run, course)
        if self._resources.warmup_is_late(self._spent_before):
            return self._end(run._replace(hurried=True), course)
        is_open_ended = self.request.num_warmup is None
        is_last = is_open_ended and self._has_settled(course)
        is_slow, searches = self._is_slow(run, course), [self._seek_field] * self._wants_field(run, course)
        searches += [self._seek_flow] * self._wants_flow(run, course, is_last)
        # Far mass makes a run slow too, and under a map it would be harder to see.
        if (searches or is_slow) and self.request.repairs and not run.audited:
            run = self._audit(run._replace(audited=True), course, is_last=False)
            if run.improper and is_open_ended:
                return self._frozen(run, course)
        for seek in searches:
            if run.stage != ABANDONED:
                run = seek(run, course) if self.can_change() else run._replace(hurried=True)
        if is_last and run.stage != ABANDONED:
            return self._end(run, course)
        if is_slow and run.stage != ABANDONED:
            run = self._examine(run._replace(asked=int(course.windows)), course, slow=True)
        return run if run.stage == ABANDONED else self._window(run, course)

    def _has_settled(self, course: Course) -> bool:
        return bool(course.ended)

    def _is_slow(self, run: Run, course: Course) -> bool:
        """Whether the chains have arrived, and yet have not settled since they were last looked at."""
        is_due = (course.windows - run.asked) * self.schedule.new >= REVIEW and 2 * course.age >= REVIEW
        is_over = self.request.num_warmup is None and self._has_settled(course)
        return bool(is_due and course.arrived and not course.rising and not is_over)

    def _wants_field(self, run: Run, course: Course) -> bool:
        request, fixed_cost = self.request, self.engine.tried.fixed_cost
        if not (request.automatic and request.is_warm and not request.patient and type(self.moves) is HMC):
            return False
        # Chains that sink into a neck keep changing region, so `age` would wait for ever longer trajectories.
        if course.windows * self.schedule.new < (FIRST_LOOK if course.arrived else LOOK_WHILE_CLIMBING):
            return False
        return Forecast.of(request, self.engine, course).calls_for_field(run, fixed_cost)

    def _wants_flow(self, run: Run, course: Course, is_last: bool) -> bool:
        request, size = self.request, self.engine.layout.size
        has_draws = course.arrived and (is_last or self._is_representative(course))
        if not (
            has_draws and flowing.may_flow(request, size) and self._resources.can_afford(FIT_SECONDS * size)
        ):
            return False
        if is_last and flowing.is_outgrown(request, self.engine.backend.fetch(warmup_of(run).moments)):
            return True
        return Forecast.of(request, self.engine, course).calls_for_flow(run, size, is_last)

    def _seek_field(self, run: Run, course: Course) -> Run:
        found = fallbacks.remedies(
            self.request, self.engine, self.moves, self._history(run, course), run.states, {"costly"}
        )
        return self._left_for(found, run._replace(priced=run.evaluations))

    def _seek_flow(self, run: Run, course: Course) -> Run:
        found = flowing.remedies(
            self.request, self._history(run, course), self.engine.backend.fetch(run.states)
        )
        # Any cheap map that would shorten the trajectories is a flow too.
        run = run._replace(flow_priced=run.evaluations, examined=tuple(sorted({"long", *run.examined})))
        return run._replace(stage=ABANDONED, remedies=tuple(found)) if found else run

    def _end(self, run: Run, course: Course) -> Run:
        run = self._audit(run, course, is_last=True) if course.length else run
        if run.stage != ABANDONED and course.arrived and course.age and not run.improper:
            run = self._examine(run, course, slow=False)
        if run.stage != ABANDONED and auditing.cannot_wait(run):
            run = self._left_for(run.remedies, run)
        return run if run.stage == ABANDONED else self._frozen(run, course)

    def _audit(self, run: Run, course: Course, is_last: bool) -> Run:
        """Look for mass that the chains have not reached. Scouts go only at the end of warm-up."""
        engine, request, moves = self.engine, self.request, self._moves(run)
        if not auditing.may_audit(engine.target, run.states.free):
            return run
        evaluator, draws, found = self._evaluator(moves), self._history(run, course), None
        if is_last and scouts.may_scout(request, engine.tried, engine.layout.size):

            def climb(plain: Kernel, states: State) -> State:
                counts = run.steps, scouts.STEPS, 1
                return engine.backend.fetch(
                    engine.explore(plain, states, counts, None, controller.CLIMBING_GAIN).states
                )

            home, moments, tuned = engine.backend.fetch(
                (run.states, warmup_of(run).moments, self._tuned(run))
            )
            found = scouts.sent(evaluator.states, climb, home, moments, tuned, self._jumps)
            evaluations = run.evaluations + scouts.STEPS * scouts.LEAPS * engine.layout.num_chains
            run = run._replace(steps=run.steps + scouts.STEPS, evaluations=evaluations)
        later, remedies = auditing.audited(request, engine, evaluator, run, draws, found)
        if remedies and course.arrived:
            return self._left_for(remedies, later, repairs=0)
        return later if is_last or later.improper else run._replace(evaluations=later.evaluations)

    def _examine(self, run: Run, course: Course, slow: bool) -> Run:
        """Abandon a warm-up, which may be `slow` to settle, that shows the need for another kernel."""
        request, backend, warmup = self.request, self.engine.backend, warmup_of(run)
        if request.patient or not request.is_warm:
            return run
        signs = fallbacks.signs(
            self.moves, *backend.fetch(backend.call(fallbacks.strain, warmup.history, course.length))
        )
        if not request.automatic:  # A map that leaves trajectories long does not repay its cost.
            is_costly = isinstance(self.moves, StandardisedHMC) and not request.carried_into(Flow)
            is_futile = "long" in signs and is_costly and self.can_change()
            return run._replace(stage=ABANDONED, remedies=()) if is_futile else run
        if not slow and signs <= set(run.examined):
            return run
        if not self.can_change():
            return run._replace(hurried=True)
        tuned = backend.fetch(self._tuned(run))
        # The end of the climb lowers E-BFMI too, so a mild sign is checked on new draws.
        if signs - set(run.examined) == {"strained"} and request.num_warmup is None:
            run, history = self.engine.watch(tuned, run, fallbacks.EXAMINED // 2, int(course.thin))
            signs = fallbacks.signs(tuned, *fallbacks.strain(history, len(history.points)))
        else:
            history = self._history(run, course)
        # Derivatives are probed once for each sign. Modes cost little to look for.
        new = signs - set(run.examined) | ({"slow"} if slow else set())
        found = new and fallbacks.remedies(request, self.engine, tuned, history, run.states, new)
        run = run._replace(examined=tuple(sorted(signs.union(run.examined))))
        return self._left_for(found, run)

    def _left_for(self, remedies: Any, run: Run, **changes: Any) -> Run:
        if not remedies:
            return run
        if not self.can_change():
            return run._replace(hurried=True)
        if fallbacks.is_for_modes(remedies[0]) and self.request.starts is None:
            remedies = [*self._half_from_prior(run), *remedies]
        # In case they fail. That is no use against modes, where it might even miss one and pass.
        last_resort = (
            []
            if fallbacks.is_for_modes(remedies[0])
            else [fallbacks.PERSEVERE | {"doubts": run.doubts, **changes}]
        )
        return run._replace(stage=ABANDONED, remedies=(*remedies, *last_resort))

    def _half_from_prior(self, run: Run) -> list[fallbacks.Remedy]:
        """Modes may be traps that only wild starts fall into. The highest chains stay, in case not."""
        request, count = self.request, self.engine.layout.num_chains
        if request.prior is None or not self.engine.tried.fixed_cost or type(self.moves) is not HMC:
            return []
        if (points := request.prior.points(count, np.random.default_rng(request.seed))) is None:
            return []
        states, fresh = self.engine.backend.fetch(run.states), self._evaluator(self.moves).states(points)
        lowest = np.argsort(np.argsort(states.log_density)) < count // 2
        starts = np.where((lowest & is_valid(fresh))[:, None], points, flatten_chains(states.free))
        note = "The chains found several modes, so half of them started again from the prior."
        return [fallbacks.using(None, request, note, starts) | {"doubts": run.doubts}]

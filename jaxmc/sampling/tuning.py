"""The host's part in warm-up: feed the controller, and do what needs another program."""

import math
import time
from importlib import import_module
from typing import Any

import jax
import numpy as np

from jaxmc.adapt import controller, metric
from jaxmc.adapt.base import Adapter, Window
from jaxmc.adapt.controller import UNLIMITED, Course, Schedule, Warmup, draws_in_window
from jaxmc.adapt.parts import adapter_of
from jaxmc.base.arguments import tree_size
from jaxmc.base.arrays import flatten_chains
from jaxmc.base.memory import check_draws_fit
from jaxmc.core.composite import Composite, with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State, empty_info
from jaxmc.core.tracing import Trial
from jaxmc.kernels.field import Field
from jaxmc.kernels.hmc import HMC
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.sampling import auditing, fallbacks, flowing, scouts
from jaxmc.sampling.costs import FIELD_SECONDS, Forecast
from jaxmc.sampling.engine import ABANDONED, SAMPLING, Engine, Run
from jaxmc.sampling.evaluator import Evaluator, MappedEvaluator, plain_shapes
from jaxmc.sampling.layout import choose_layout
from jaxmc.sampling.request import Request, Resources
from jaxmc.sampling.starts import at_inits, blank_states, disperse, free_shapes, is_valid

REVIEW = 96
"""Most targets settle in fewer draws than this, so one that has not is looked at for a cause."""

CAUTION = 0.7
"""A step that proves too large is cut by this factor, which gives about eight times fewer divergences."""

FIRST_LOOK, LOOK_WHILE_CLIMBING = 32, 64
"""The draws, since the chains arrived or since they started, from which a run's cost is first predicted."""

CHANGE_COST = 3.0
"""Another kernel takes about this many times this one's compilation to find, compile and tune."""


class Tuning:
    """The warm-up of one request.

    Attributes:
        moves: The kernel that is tuned, without its target.
        first: The run at its start.
    """

    def __init__(self, request: Request, resources: Resources, tried: Trial) -> None:
        """Disperse the starts while the chunk compiles."""
        self.request, self._resources, backend, kernel = request, resources, resources.backend, request.kernel
        began, self._is_mapped = (
            time.monotonic(),
            isinstance(kernel, StandardisedHMC) and request.starts is not None,
        )
        free = (plain_shapes if self._is_mapped else free_shapes)(kernel, request.init)
        rng = np.random.default_rng(request.seed)
        layout = choose_layout(
            tree_size(free),
            tried,
            request.num_chains,
            request.target_ess,
            kernel.ensemble,
            backend.num_groups,
        )
        for_ess = None if request.target_ess is None else math.ceil(request.target_ess / layout.num_chains)
        least = min(n for n in (for_ess, request.num_draws) if n is not None)
        check_draws_fit(tried.draw, layout.num_chains, least, resources.spill)

        words = rng.integers(2**32, size=(layout.num_groups, 2), dtype=np.uint32)
        new = draws_in_window(layout.num_chains, request.num_warmup)
        self.engine = engine = Engine(
            backend, sized(request, free), layout, tried, request.record, words, new
        )
        blank = (
            MappedEvaluator(engine, engine.target, request.init).blank
            if self._is_mapped
            else blank_states(engine.target, request.init, layout, tried.version)
        )
        self.moves, self.schedule = (
            with_target(engine.target, None),
            schedule_for(request, engine.target, blank, new),
        )
        compiling = [backend.in_background(self._compile, blank)]
        if backend.compiles:
            compiling.append(backend.in_background(self._compile_review, blank))
        if self._is_mapped:  # Its states come from the chunk.
            compiling[0].result()
        states = self._first_states(rng)
        engine.target.check(states.position)
        self._jumps = scouts.jumps(rng, layout.num_chains, layout.size)
        import_module("scipy.special")  # Tuning needs it, and here it loads while the chunk compiles.
        for future in compiling:
            future.result()
        warmup = backend.call(controller.begin, self.schedule, self.moves, states)
        self.first = Run(states, warmup, doubts=request.doubts)
        self._change_seconds = max(CHANGE_COST * (time.monotonic() - began), FIELD_SECONDS)
        self._spent_before = resources.share_spent()

    def advance(self, run: Run) -> Run:
        """One window of draws and its review."""
        engine, backend, warmup = self.engine, self.engine.backend, _known(run)
        course: Course = backend.fetch(warmup.course)
        if run.steps >= self.schedule.num_steps:
            return self._end(run, course)
        if self._resources.warmup_is_late(self._spent_before):
            return self._end(run._replace(hurried=True), course)
        is_open_ended = self.request.num_warmup is None
        is_last = is_open_ended and self._has_settled(course)
        searches, is_slow = self._searches(run, course, is_last), self._is_slow(run, course)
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
        if run.stage == ABANDONED:
            return run
        if course.lacks_rank and self._is_representative(course):
            warmup = warmup._replace(tuning=metric.with_room(backend.fetch(warmup.tuning)))

        tuned = backend.call(controller.applied, self.schedule, warmup.tuning, self._moves(run))
        num_draws, thin = map(int, controller.next_counts(self.schedule, course, run.steps))
        steps, counts = run.steps + num_draws * thin, (run.steps, num_draws, thin)
        states, window, offsets, _ = engine.explore(
            tuned, run.states, counts, warmup.records.offsets, course.gain
        )
        if num_draws >= self.schedule.new:
            warmup, states = backend.call(
                controller.review, self.schedule, warmup, tuned, states, window, offsets, np.int32(steps)
            )
        self._resources.progress.advance(num_draws * thin)
        evaluations = run.evaluations + int(backend.fetch(warmup.course.evaluations))
        return run._replace(states=states, warmup=warmup, steps=steps, evaluations=evaluations)

    def kernel(self, run: Run) -> Kernel:
        """For the kept draws, without its target."""
        caution = np.float64(CAUTION**run.retries)
        tuned = self.engine.backend.call(
            controller.finished, self.schedule, _known(run).tuning, self._moves(run), caution
        )
        return self.engine.backend.fetch(tuned)

    def can_change(self) -> bool:
        """Whether there is time left to compile and tune another kernel."""
        return self._resources.can_afford(self._change_seconds)

    def _evaluator(self, moves: Kernel) -> Any:
        target = self.engine.target
        if self._is_mapped:
            return MappedEvaluator(self.engine, with_target(moves, target), self.request.init)
        return Evaluator(self.engine, target, self.request.init)

    def _first_states(self, rng: np.random.Generator) -> State:
        engine, request = self.engine, self.request
        if request.starts is not None:
            return self._evaluator(self.moves).states(request.starts)
        if request.inits is not None:
            return at_inits(engine.target, request.inits, engine.layout, engine.tried, request.record)
        # A solver may take very long at a start that the prior rules out.
        prior = None if engine.tried.fixed_cost else request.prior
        return disperse(engine.target, request.init, engine.layout, engine.tried, request.record, rng, prior)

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

    def _moves(self, run: Run) -> Kernel:
        return self.moves

    def _has_settled(self, course: Course) -> bool:
        return bool(course.ended)

    def _is_representative(self, course: Course) -> bool:
        """Whether the draws say enough about the target to compile another program for it."""
        return bool(course.age >= (FIRST_LOOK if course.arrived else LOOK_WHILE_CLIMBING))

    def _is_slow(self, run: Run, course: Course) -> bool:
        """Whether the chains have arrived, and yet have not settled since they were last looked at."""
        is_due = (course.windows - run.asked) * self.schedule.new >= REVIEW and 2 * course.age >= REVIEW
        is_over = self.request.num_warmup is None and self._has_settled(course)
        return bool(is_due and course.arrived and not course.rising and not is_over)

    def _searches(self, run: Run, course: Course, is_last: bool) -> list[Any]:
        """Those for a map that the run looks long enough to repay, in the order to try them."""
        request, size = self.request, self.engine.layout.size
        forecast, searches = Forecast.of(request, self.engine, course), []
        may_change = request.automatic and request.is_warm and not request.patient and type(self.moves) is HMC
        # Chains that sink into a neck keep changing region, so `age` would wait for ever longer trajectories.
        has_draws = course.windows * self.schedule.new >= (
            FIRST_LOOK if course.arrived else LOOK_WHILE_CLIMBING
        )
        if may_change and has_draws and forecast.calls_for_field(run, self.engine.tried.fixed_cost):
            searches.append(self._seek_field)
        if (
            flowing.may_flow(request, size)
            and course.arrived
            and (is_last or self._is_representative(course))
        ):
            is_outgrown = is_last and flowing.is_outgrown(
                request, self.engine.backend.fetch(_known(run).moments)
            )
            searches += [self._seek_flow] * (is_outgrown or forecast.calls_for_flow(run, size, is_last))
        return searches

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

    def _compile(self, blank: State) -> None:
        with np.errstate(all="ignore"):
            adapter = self.schedule.adapter
            tuned = adapter.apply(adapter.init(self.moves, blank), self.moves)
            self.engine.compile(tuned, blank, self.request.thin or 1)

    def _compile_review(self, blank: State) -> None:
        call, schedule, count = self.engine.backend.call, self.schedule, len(blank.log_density)
        warmup = call(controller.begin, schedule, self.moves, blank)
        tuned = call(controller.applied, schedule, warmup.tuning, self.moves)
        one = controller.seen(tuned, blank, empty_info(blank))
        window = jax.tree.map(lambda leaf: np.stack([leaf] * schedule.new), one)
        call(
            controller.review,
            schedule,
            warmup,
            tuned,
            blank,
            window,
            np.zeros(count, np.float32),
            np.int32(0),
        )
        call(controller.finished, schedule, warmup.tuning, self.moves, np.float64(1))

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

            home, moments, tuned = engine.backend.fetch((run.states, _known(run).moments, self._tuned(run)))
            found = scouts.sent(evaluator.states, climb, home, moments, tuned, self._jumps)
            evaluations = run.evaluations + scouts.STEPS * scouts.LEAPS * engine.layout.num_chains
            run = run._replace(steps=run.steps + scouts.STEPS, evaluations=evaluations)
        later, remedies = auditing.audited(request, engine, evaluator, run, draws, found)
        if remedies and course.arrived:
            return self._left_for(remedies, later, repairs=0)
        return later if is_last or later.improper else run._replace(evaluations=later.evaluations)

    def _history(self, run: Run, course: Course) -> Window:
        return self.engine.backend.fetch(_known(run).history._replace(memory=None)).last(int(course.length))

    def _tuned(self, run: Run) -> Kernel:
        return self.engine.backend.call(
            controller.applied, self.schedule, _known(run).tuning, self._moves(run)
        )

    def _frozen(self, run: Run, course: Course) -> Run:
        request = self.request
        thin = request.thin or (int(course.thin) if request.num_draws is None else 1)
        warmup = _known(run)._replace(history=None)  # type: ignore[arg-type]
        return run._replace(stage=SAMPLING, warmup=warmup, thin=thin)

    def _examine(self, run: Run, course: Course, slow: bool) -> Run:
        """Abandon a warm-up, which may be `slow` to settle, that shows the need for another kernel."""
        request, backend, warmup = self.request, self.engine.backend, _known(run)
        if request.patient or not request.is_warm:
            return run
        signs = fallbacks.signs(
            self.moves, *backend.fetch(backend.call(fallbacks.strain, warmup.history, course.length))
        )
        if not request.automatic:  # A map that leaves trajectories long does not repay its cost.
            is_costly = isinstance(self.moves, StandardisedHMC) and not flowing.flow_of(request)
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


def has_field(request: Request) -> bool:
    """Whether its chains were carried into a `Field`, which warm-up may fit again."""
    kernel: Any = request.kernel
    return (
        type(kernel) is StandardisedHMC and isinstance(kernel.hierarchy, Field) and request.starts is not None
    )


def sized(request: Request, free: Any) -> Kernel:
    """The request's kernel, with the defaults that suit its position, unless it is to be used as given."""
    kernel = request.kernel
    return kernel.sized(free) if isinstance(kernel, Composite) and request.num_warmup != 0 else kernel


def schedule_for(
    request: Request, kernel: Kernel, states: State, new: int, most: int = controller.MOST_HISTORY
) -> Schedule:
    """For states with these shapes."""
    count, steps = len(states.log_density), request.num_warmup
    adapter = Adapter() if steps is not None and steps < new else adapter_of(kernel, states)
    like = jax.tree.map(lambda leaf: leaf[None], controller.seen(kernel, states, empty_info(states)))
    planned, steps = (request.target_ess or 0) / count, UNLIMITED if steps is None else steps
    return Schedule.of(
        adapter,
        like,
        count,
        new,
        most,
        num_steps=np.int32(steps),
        planned=np.float64(planned),
        may_grow=not has_field(request),
        target_acceptance=request.target_acceptance,
    )


def _known(run: Run) -> Warmup:
    assert run.warmup is not None
    return run.warmup

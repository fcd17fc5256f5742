"""The host's part in warm-up: start the chains, compile, and feed the controller window by window."""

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
from jaxmc.base.memory import check_draws_fit
from jaxmc.core.composite import Composite, with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.state import State, empty_info
from jaxmc.core.tracing import Trial
from jaxmc.kernels.field import Field
from jaxmc.kernels.standardised import StandardisedHMC
from jaxmc.sampling import scouts
from jaxmc.sampling.costs import FIELD_SECONDS
from jaxmc.sampling.engine import SAMPLING, Engine, Run
from jaxmc.sampling.evaluator import Evaluator, MappedEvaluator, plain_shapes
from jaxmc.sampling.layout import choose_layout
from jaxmc.sampling.request import Request, Resources
from jaxmc.sampling.starts import at_inits, blank_states, disperse, free_shapes

CAUTION = 0.7
"""A step that proves too large is cut by this factor, which gives about eight times fewer divergences."""

FIRST_LOOK, LOOK_WHILE_CLIMBING = 32, 64
"""The draws, since the chains arrived or since they started, from which a run's cost is first predicted."""

CHANGE_COST = 3.0
"""Another kernel takes about this many times this one's compilation to find, compile and tune."""


class Warming:
    """The warm-up of one request's kernel.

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

    def kernel(self, run: Run) -> Kernel:
        """For the kept draws, without its target."""
        caution = np.float64(CAUTION**run.retries)
        tuned = self.engine.backend.call(
            controller.finished, self.schedule, warmup_of(run).tuning, self._moves(run), caution
        )
        return self.engine.backend.fetch(tuned)

    def can_change(self) -> bool:
        """Whether there is time left to compile and tune another kernel."""
        return self._resources.can_afford(self._change_seconds)

    def _window(self, run: Run, course: Course) -> Run:
        """One window of draws and its review."""
        engine, backend, warmup = self.engine, self.engine.backend, warmup_of(run)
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

    def _frozen(self, run: Run, course: Course) -> Run:
        request = self.request
        thin = request.thin or (int(course.thin) if request.num_draws is None else 1)
        warmup = warmup_of(run)._replace(history=None)  # type: ignore[arg-type]
        return run._replace(stage=SAMPLING, warmup=warmup, thin=thin)

    def _first_states(self, rng: np.random.Generator) -> State:
        engine, request = self.engine, self.request
        if request.starts is not None:
            return self._evaluator(self.moves).states(request.starts)
        if request.inits is not None:
            return at_inits(engine.target, request.inits, engine.layout, engine.tried, request.record)
        # A solver may take very long at a start that the prior rules out.
        prior = None if engine.tried.fixed_cost else request.prior
        return disperse(engine.target, request.init, engine.layout, engine.tried, request.record, rng, prior)

    def _evaluator(self, moves: Kernel) -> Any:
        target = self.engine.target
        if self._is_mapped:
            return MappedEvaluator(self.engine, with_target(moves, target), self.request.init)
        return Evaluator(self.engine, target, self.request.init)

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

    def _moves(self, run: Run) -> Kernel:
        return self.moves

    def _tuned(self, run: Run) -> Kernel:
        return self.engine.backend.call(
            controller.applied, self.schedule, warmup_of(run).tuning, self._moves(run)
        )

    def _history(self, run: Run, course: Course) -> Window:
        return self.engine.backend.fetch(warmup_of(run).history._replace(memory=None)).last(
            int(course.length)
        )

    def _is_representative(self, course: Course) -> bool:
        """Whether the draws say enough about the target to compile another program for it."""
        return bool(course.age >= (FIRST_LOOK if course.arrived else LOOK_WHILE_CLIMBING))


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
        may_grow=not request.carried_into(Field),
        target_acceptance=request.target_acceptance,
    )


def warmup_of(run: Run) -> Warmup:
    """The run's warm-up, which one that is being tuned has."""
    assert run.warmup is not None
    return run.warmup

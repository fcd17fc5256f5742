"""The engine under `vmap`: one model on many data sets, each with its own tuning, length and verdict.

A fit that needs anything more, such as new starts, another kernel or a far longer run, leaves the batch. It
is then made alone, so it holds up no other.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxmc.adapt import controller
from jaxmc.adapt.controller import Course, Schedule, Warmup
from jaxmc.base.arguments import tree_size
from jaxmc.base.arrays import cast_like, flatten_chains
from jaxmc.base.host import largest_divisor, on_cpu
from jaxmc.base.memory import check_draws_fit
from jaxmc.base.module import Array, Held, PyTree
from jaxmc.core.composite import with_target
from jaxmc.core.kernel import Kernel
from jaxmc.core.per_chain import PerChain
from jaxmc.core.state import State, select
from jaxmc.core.target import Target
from jaxmc.core.tracing import Trial
from jaxmc.diagnostics.series import MIN_DRAWS
from jaxmc.results.mixing import NUM_STARTS, Mixing
from jaxmc.results.verdict import (
    FUNNEL_EBFMI,
    Draws,
    Evidence,
    are_stuck,
    has_momentum,
    pooled_ebfmi,
    steps_too_large,
)
from jaxmc.sampling import auditing, fallbacks, scouts, starts, stopping
from jaxmc.sampling.attempt import result_of
from jaxmc.sampling.chunk import Orders, Output, Program, capacity, chunk
from jaxmc.sampling.devices import strongly_typed
from jaxmc.sampling.engine import ENDED, Run
from jaxmc.sampling.layout import choose_layout
from jaxmc.sampling.request import Request
from jaxmc.sampling.result import Result
from jaxmc.sampling.warming import schedule_for, sized

MOST_WINDOWS, HISTORY = 40, 32
"""A fit whose tuning has not settled after this many windows leaves. Adapters learn from this many draws."""

GROWTH, MOST_ROUNDS = 1.3, 12
"""The lengths at which fits are checked grow by this factor. They depend on no other fit."""

BLOCK = 4
"""On a CPU, this many fits step together: enough to hide the cost of each operation."""

RHAT_DRAWS, RHAT_TOTAL = 96, 880
"""R-hat seldom passes on fewer draws of each chain, or in all, however independent they are."""

CHAIN_ESS = 100
"""Each chain pays for a warm-up and for passing R-hat, so there is one for this much ESS, from 4 to 16."""


class Batch:
    """Fits for data of the same shapes as the request's. Each array has a leading axis of fits."""

    compiles = True

    def __init__(self, request: Request, tried: Trial) -> None:
        self._request, self._tried, kernel = request, tried, request.kernel
        free, ess = starts.free_shapes(kernel, request.init), request.target_ess
        usual = 2 ** int(np.clip(np.log2((ess or np.inf) / CHAIN_ESS), 2, 4))
        count = request.num_chains or (None if kernel.ensemble else usual)
        self._layout = layout = choose_layout(tree_size(free), tried, count, ess, kernel.ensemble, 1)
        count, kernel = layout.num_chains, sized(request, free)
        self._moves, blank = (
            with_target(kernel, None),
            starts.blank_states(kernel, request.init, layout, tried.version),
        )
        new = controller.draws_in_window(2 * count, request.num_warmup)
        self._schedule = schedule_for(request, kernel, blank, new, HISTORY)
        self._least_ess = ess or stopping.LEAST_ESS
        first = max(
            stopping.first_round(self._least_ess, 1.5, count),
            max(RHAT_DRAWS, RHAT_TOTAL // count) * (count <= NUM_STARTS),
        )
        lengths = [math.ceil(first * GROWTH**k) for k in range(MOST_ROUNDS)]
        most = request.num_draws or lengths[-1]
        self._lengths = sorted({min(n, most) for n in lengths}) if ess else [most]
        rows = min(capacity(tree_size(tried.draw) * count), self._lengths[0])
        self._program = Program(request.record, tried.version, new, rows)
        self.numbers = count * max(tried.largest_array, layout.size * (self._lengths[0] + HISTORY))
        """About how many one fit holds."""

    def call(self, function: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
        """As `Backend.call`, for each fit."""
        return _mapped(function)(*inputs)

    def fetch(self, tree: PyTree) -> PyTree:
        return jax.tree.map(np.asarray, tree)

    def fit(self, args: PyTree, seeds: np.ndarray, count: int) -> list[Result | None]:
        """The results of the first `count` fits, with None for those that left. The rest are padding."""
        request, layout, width = self._request, self._layout, len(seeds)
        check_draws_fit(self._tried.draw, width * layout.num_chains, self._lengths[0])
        words, offsets, jumps = map(np.stack, zip(*map(self._random_numbers, seeds), strict=True))
        data, target = (
            jax.device_put(Held(args)),
            Target(request.kernel.log_density, constraints=request.kernel.constraints),
        )

        def at(offsets: Array) -> Any:
            return _evaluate(
                self._tried.version, with_target(self._moves, target), request.init, data, offsets
            )

        def run(
            moves: Kernel, states: State, active: Array, counts: Any, offsets: Array = None, gain: Array = 0
        ) -> Output:
            first, num_draws, thin = (np.asarray(each, np.int32) for each in counts)
            offsets = np.zeros((width, layout.num_chains), np.float32) if offsets is None else offsets
            own = (
                moves,
                data,
                states,
                Orders(words, (first, thin + 0 * first), offsets, np.full(width, gain, np.float32)),
            )
            return _chunks(self._program, target, own, active, num_draws)

        states, round_trip = at(offsets)
        known, round_trip = self.fetch((states, jax.tree.map(lambda leaf: np.asarray(leaf)[0], round_trip)))
        starts.check_inside(request.kernel, request.init, round_trip, "init")
        staying = (
            (np.arange(width) < count) & starts.is_valid(known).all(1) & self._passes_checks(args, known)
        )
        warmup, states, steps, evaluations, staying = self._warm_up(run, states, staying)
        origin = flatten_chains(round_trip[0], 0).astype(float)

        def at_points(points: Array) -> State:
            return at(np.asarray(points) - origin)[0]

        if scouts.may_scout(request, self._tried, layout.size):
            tuned = _applied(self._schedule, warmup.tuning, self._moves)
            points, plain = self.call(scouts.departures, warmup.moments, tuned, jumps)
            sent = self.call(scouts.valid_or, at_points(points), states)
            back = run(plain, sent, staying, (steps, scouts.STEPS, 1), None, controller.CLIMBING_GAIN).states
            chosen, halfway = self.call(scouts.finds, back, states, warmup.moments)
            staying &= ~np.asarray(self.call(scouts.beyond_tails, chosen, back, at_points(halfway))).any(1)
            steps, evaluations = (
                steps + scouts.STEPS,
                evaluations + scouts.STEPS * scouts.LEAPS * layout.num_chains,
            )
        if (
            auditing.may_audit(request.kernel, known.free)
            and steps.max() * layout.num_chains >= auditing.LEAST_DRAWS
        ):
            staying &= ~auditing.suspects(self.fetch(warmup.history), at_points)
        tuned, states = _finished(self._schedule, warmup.tuning, self._moves, states)
        thin = (
            np.asarray(request.thin or (warmup.course.thin if request.num_draws is None else 1)) + 0 * steps
        )
        found, states = self._collect(partial(run, tuned), states, steps, thin, staying)

        kernels, ends, own_args = (_rows(self.fetch(tree)) for tree in (tuned, states, Held(args)))
        results: list[Result | None] = [None] * count
        for k, (draws, mixing) in found.items():
            kernel = with_target(kernels(k), target)
            kernel._set(args=own_args(k).value)
            evidence = Evidence(kernel, draws, int(thin[k]), self._least_ess, mixing)
            total = int(evaluations[k] + draws.info.num_evaluations.sum())
            last = Run(ends(k), None, ENDED, evaluations=total, num_warmup=int(steps[k]), thin=int(thin[k]))
            result = result_of(request._replace(kernel=kernel), evidence, last, layout.superchains, words[k])
            curable = request.automatic and any(
                problem.kind in fallbacks.CURABLE for problem in result.problems
            )
            results[k] = None if curable else result
        return results

    def _random_numbers(self, seed: np.ndarray) -> tuple[np.ndarray, ...]:
        rng, layout = np.random.default_rng(seed), self._layout
        words = rng.integers(2**32, size=(1, 2), dtype=np.uint32)
        return (
            words,
            starts.first_offsets(layout, rng)[layout.superchains],
            scouts.jumps(rng, layout.num_chains, layout.size),
        )

    def _passes_checks(self, args: PyTree, states: State) -> bool:
        """If not, each fit is made alone, and the one at fault raises the error."""
        kernel, stride = self._request.kernel, -(-self._layout.num_chains // 4)
        try:
            if self._tried.indexes:
                fits = np.arange(len(states.log_density)).repeat(self._layout.num_chains)[::stride]
                free = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[::stride], states.free)
                repeated = jax.tree.map(lambda leaf: leaf[fits], Held(args)).value
                self._tried.check_indices(
                    kernel.replace(args=tuple(map(PerChain, repeated))), free, self._request.record
                )
            if type(kernel).check is not Kernel.check:
                own, positions = _rows(Held(args)), _rows(states.position)
                for k in range(len(states.log_density)):
                    kernel.replace(args=own(k).value).check(positions(k))
        except (IndexError, TypeError, ValueError):
            return False
        return True

    def _warm_up(self, run: Callable[..., Output], states: State, staying: np.ndarray) -> tuple[Any, ...]:
        schedule, fixed = self._schedule, self._request.num_warmup is not None
        warmup, tuned, offsets = _begin(schedule, self._moves, states)
        steps, evaluations, active = np.zeros(len(staying), np.int32), np.zeros(len(staying), int), staying
        course: Course = self.fetch(warmup.course)
        for _ in range(controller.UNLIMITED if fixed else MOST_WINDOWS):
            staying = staying & ~course.lacks_rank
            if not (active := staying & (steps < schedule.num_steps if fixed else ~course.settled)).any():
                break
            num_draws, thin = controller.next_counts(schedule, course, steps)
            output = run(tuned, states, active, (steps, num_draws.max(), thin), offsets, course.gain)
            steps = steps + (num_draws * active * thin).astype(np.int32)
            full = active & (num_draws >= schedule.new)
            warmup, states, tuned, offsets = _review(schedule, full, warmup, tuned, *output[:3], steps)
            course = self.fetch(warmup.course)
            evaluations += full * course.evaluations.astype(int)
        return warmup, states, steps, evaluations, staying & (fixed | course.settled)

    def _collect(
        self,
        run: Callable[..., Output],
        states: State,
        steps: np.ndarray,
        thin: np.ndarray,
        active: np.ndarray,
    ) -> tuple[dict[int, tuple[Draws, Mixing | None]], State]:
        """The draws and their measures, for each fit that ends in the batch."""
        request, rows, done, found = self._request, self._program.capacity, 0, {}
        fits, pieces = np.flatnonzero(active), list[Draws]()
        for length in self._lengths:
            if not len(fits):
                break
            active = np.isin(np.arange(len(steps)), fits)
            for first in range(done, length, rows):
                count = min(rows, length - first)
                states, _, _, piece = run(states, active, (steps + first * thin, count, thin))
                pieces.append(
                    jax.tree.map(lambda x, n=count, own=fits: np.asarray(x)[own, :n].swapaxes(1, 2), piece)
                )
            draws, done = jax.tree.map(lambda *leaves: np.concatenate(leaves, 2), *pieces), length
            mixing, need, leaving = self._check(draws, thin[fits], length)
            ending, own = ~leaving & (~(need > 1) | (length == request.num_draws)), _rows(draws)
            for k in np.flatnonzero(ending):
                found[int(fits[k])] = (
                    jax.tree.map(np.copy, own(k)),
                    mixing and Mixing(*(each[k] for each in mixing)),
                )
            going = ~leaving & ~ending
            fits, pieces = fits[going], [jax.tree.map(lambda leaf, going=going: leaf[going], draws)]
        return found, states

    def _check(self, draws: Draws, thin: np.ndarray, length: int) -> tuple[Mixing | None, Array, np.ndarray]:
        """The measures of draws shaped (fit, chain, draw, ...), the growth they need, and who leaves."""
        request, count, info, momentum = self._request, len(thin), draws.info, has_momentum(self._moves)
        if length < MIN_DRAWS:
            return None, np.zeros(count), np.zeros(count, bool)
        values = np.moveaxis(flatten_chains(draws.values, 3), 0, 2)
        mixing = stopping.measure(
            values, stopping.screen(values), self._layout.superchains.max() + 1, self._least_ess, count
        )
        mixing = Mixing(*(each.reshape(count, -1) for each in mixing))
        check = stopping.Check(mixing, steps_too_large(info, thin, momentum), are_stuck(info).any(-1))
        need = stopping.growth_needed(check, self._least_ess, length)
        leaving = check.steps_too_large & (request.num_warmup is None)
        if request.automatic and request.is_warm and momentum:
            leaving |= (pooled_ebfmi(info.energy) < FUNNEL_EBFMI) | (
                info.num_evaluations.mean((1, 2)) > fallbacks.LONG
            )
        if self._lengths[-1] != request.num_draws:
            leaving |= self._least_ess * length > self._lengths[-1] * mixing.ess.min(1)
        return mixing, need, leaving


def _rows(tree: PyTree) -> Callable[[Any], PyTree]:
    leaves, structure = jax.tree.flatten(tree)
    return lambda k: jax.tree.unflatten(structure, [leaf[k, ...] for leaf in leaves])


@functools.cache
def _mapped(function: Callable[..., PyTree], in_axes: Any = 0) -> Callable[..., PyTree]:
    return jax.jit(jax.vmap(strongly_typed(function), in_axes))


@partial(jax.jit, static_argnums=0)
def _evaluate(version: bytes, kernel: Kernel, init: PyTree, data: Held, offsets: Array) -> Any:
    return jax.vmap(lambda own, moved: starts.evaluate(kernel.replace(args=own.value), init, moved, version))(
        data, offsets
    )


@partial(jax.jit, static_argnums=0)
def _chunks(program: Program, target: Target, inputs: Any, active: Array, num_draws: Array) -> Output:
    """A chunk of each `active` fit. The others keep their states.

    On a CPU they go in small blocks, the active ones first, so that few wait for a long trajectory.
    """

    def one(num_draws: Array, moves: Kernel, own: Held, states: State, orders: Orders) -> Output:
        orders = orders._replace(counts=(orders.counts[0], num_draws, orders.counts[1]))
        return chunk(program, with_target(moves, target.replace(args=own.value)), states, orders)

    def block(fits: Array) -> Output:
        own = jax.tree.map(lambda leaf: leaf[fits], inputs)
        return jax.vmap(partial(one, num_draws * active[fits[0]]))(*own)

    order = jax.numpy.argsort(~active, stable=True)
    size = largest_divisor(len(active), BLOCK) if on_cpu() else len(active)
    places, made = jax.numpy.argsort(order), jax.lax.map(block, order.reshape(-1, size))
    output = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[places], made)
    return output._replace(states=select(active, output.states, inputs[2])).unstacked()


def _next(schedule: Schedule, warmup: Warmup, moves: Kernel) -> tuple[Kernel, Array]:
    return controller.applied(schedule, warmup.tuning, moves), warmup.records.offsets.astype(np.float32)


def _begin_one(schedule: Schedule, moves: Kernel, states: State) -> Any:
    return (warmup := controller.begin(schedule, moves, states)), *_next(schedule, warmup, moves)


def _review_one(
    schedule: Schedule, active: Array, warmup: Warmup, tuned: Kernel, states: State, *rest: Any
) -> Any:
    later = cast_like((warmup, states), controller.review(schedule, warmup, tuned, states, *rest))
    warmup, states = select(active, later, (warmup, states))
    return warmup, states, *_next(schedule, warmup, tuned)


def _finish_one(schedule: Schedule, tuning: PyTree, moves: Kernel, states: State) -> tuple[Kernel, State]:
    return (tuned := schedule.adapter.finish(tuning, moves)), tuned.end_warmup(states)


_begin = _mapped(_begin_one, (None, None, 0))
_review = _mapped(_review_one, (None, *[0] * 7))
_applied = _mapped(controller.applied, (None, 0, None))
_finished = _mapped(_finish_one, (None, 0, None, 0))

"""Warm-up in the coordinates of a `Field`, which is fitted again whenever the chains outgrow it."""

from typing import Any

import numpy as np

from jaxmc.adapt import controller
from jaxmc.adapt.controller import Course
from jaxmc.base.arrays import flatten_chains
from jaxmc.diagnostics.names import Names
from jaxmc.geometry import skew
from jaxmc.geometry.field import is_outgrown
from jaxmc.kernels.field import Field
from jaxmc.sampling import fallbacks
from jaxmc.sampling.engine import ABANDONED, Run
from jaxmc.sampling.mapping import Mapper
from jaxmc.sampling.starts import is_valid
from jaxmc.sampling.tuning import Tuning

LEAST_DRAWS = 72
"""Those of settling after a fit. Before the parents have spread out, they seem to mix faster than they do."""

REFIT_DRAWS, MOST_REFITS = 24, 8
"""The draws after which the map is compared with the chains, and how often it may be fitted again."""

SKEW_CROSSINGS, SKEW_AGAIN = 4, 48
"""The autocorrelation times that draws must span to show a skew, since chains that drift show false ones, and
the draws that it takes to overrule an earlier fit."""

FIT_DRAWS = 64
"""About how many draws a new fit is made from."""


class FieldTuning(Tuning):
    """For a map to which the chains of plain HMC were carried over."""

    def advance(self, run: Run) -> Run:
        assert run.warmup is not None
        course: Course = self.engine.backend.fetch(run.warmup.course)
        is_due = course.windows > 0 and course.windows * self.schedule.new % REFIT_DRAWS < self.schedule.new
        may_refit = is_due and 2 * run.steps < self.schedule.num_steps and run.refits < MOST_REFITS
        later = (may_refit and self._improved(run, course)) or super().advance(run)
        if later.stage == ABANDONED and not later.remedies:
            return later._replace(remedies=self._new_search(run, course))
        return later

    def _improved(self, run: Run, course: Course) -> Run | None:
        """With a map that suits the chains better, or None if this one will do."""
        field, (points, gradients) = self._moves(run).hierarchy, self._rows(run, course)
        if is_outgrown(field, points):
            mapper, (points, chains) = self._mapper(run), self._unstandardised(run, points)
            if mapper.lacks_scales(field, points) and (remedies := self._new_search(run, course)):
                return run._replace(stage=ABANDONED, remedies=remedies)
            found = mapper.again(field, points, chains)
            run = run._replace(evaluations=run.evaluations + mapper.evaluator.evaluations)
            return self._restarted(run, *found) if found else run._replace(stage=ABANDONED)
        if course.age < max(SKEW_CROSSINGS * course.autocorrelation_time, SKEW_AGAIN * field.skew.bend.any()):
            return None
        if not (bent := skew.fit(field.skew, points[:, (parents := field.parents)], gradients[:, parents])):
            return None
        chains = flatten_chains(self.engine.backend.fetch(run.states.free)).astype(float)
        chains[:, parents] = bent.inverse(field.skew.at(chains[:, parents])[0])
        return self._restarted(run, field.replace(skew=bent), chains)

    def _new_search(self, run: Run, course: Course) -> tuple[fallbacks.Remedy, ...]:
        """Where the chains have gone, there may be parents that did not show before."""
        if self.request.repairs <= 0 or not self.can_change():
            return ()
        found = self._mapper(run).first(*self._unstandardised(run, self._rows(run, course)[0]))
        if found is None or set(found[0]["hierarchy"].parents) <= set(self._moves(run).hierarchy.parents):
            return ()
        request = self.request._replace(notes=self.request.notes[:-1])
        return (fallbacks.standardising(request, Names.of_chains(run.states.free), *found),)

    def _rows(self, run: Run, course: Course) -> list[np.ndarray]:
        """The points and the gradients that tuning last learned from."""
        assert run.warmup is not None
        length, history = max(int(course.length), self.schedule.new), run.warmup.history[:2]
        return [
            x[-length:].reshape(-1, x.shape[-1]).astype(float) for x in self.engine.backend.fetch(history)
        ]

    def _unstandardised(self, run: Run, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Some of the rows, and the chains, in the coordinates of plain HMC."""
        count, chains = self.engine.layout.num_chains, self.engine.backend.fetch(run.states.free)
        rows = np.resize(
            rows[:: max(len(rows) // FIT_DRAWS, 1)], (max(FIT_DRAWS // count, 1), count, rows.shape[1])
        )
        *points, chains = map(
            self._evaluator(self._moves(run)).unstandardised, (*rows, flatten_chains(chains))
        )
        return np.concatenate(points), chains

    def _mapper(self, run: Run) -> Mapper:
        return Mapper(self.engine, self.request.init, [*self.request.seed, run.steps])

    def _restarted(self, run: Run, field: Field, chains: np.ndarray) -> Run:
        """Tuning starts again."""
        run, backend = run._replace(field=field, refits=run.refits + 1), self.engine.backend
        states = self._evaluator(moves := self._moves(run)).states(chains)
        if not is_valid(states).all():
            return run._replace(stage=ABANDONED)
        return run._replace(
            states=states, warmup=backend.call(controller.begin, self.schedule, moves, states), asked=0
        )

    def _moves(self, run: Run) -> Any:
        return self.moves if run.field is None else self.moves.replace(hierarchy=run.field)

    def _has_settled(self, course: Course) -> bool:
        return bool(course.ended and course.windows * self.schedule.new >= LEAST_DRAWS)

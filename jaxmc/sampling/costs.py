"""Whether a run will be long enough to repay a map. It is judged by sizes, so that draws repeat."""

from typing import NamedTuple

from jaxmc.adapt.controller import Course
from jaxmc.sampling.engine import Engine, Run
from jaxmc.sampling.request import DEFAULT_ESS, Request

NUMBER_SECONDS, CALL_SECONDS, LOOP_SECONDS = 3e-10, 3e-5, 2e-7
"""Rough costs of a gradient: for each unit of work, and if it has a loop or calls Python, for the call and
for each coordinate."""

COORDINATE_WORK = 20
"""That of the integrator, for each coordinate."""

FIELD_SECONDS, FIELD_EVALUATIONS = 3.0, 80
"""A `Field` takes about this long to find and compile, and may do no better than plain HMC at so many
gradients for each effective draw. A run must be predicted to pass both."""

FLOW_SECONDS, LEAST_EVALUATIONS = 0.5, 16
"""Likewise for a `Flow`, apart from its fit. The second holds for any map of a loop or a callback."""

FIT_SECONDS, FIT_SHARE = 0.02, 0.5
"""That fit takes about this long for each coordinate. It may fail, so it gets only this share of a run."""

LOOK_AGAIN, LOOK_SECONDS = 2.5, 0.15
"""Chains far from the mass may show no structure. So it is sought again when the cost of warm-up has grown by
this factor, and is that many times the cost of a search."""


class Forecast(NamedTuple):
    """The cost of sampling with the present kernel.

    Attributes:
        evaluations: For each effective draw.
        gradient_seconds, seconds: For one gradient, and for the whole run.
    """

    evaluations: float
    gradient_seconds: float
    seconds: float

    @classmethod
    def of(cls, request: Request, engine: Engine, course: Course) -> "Forecast":
        """From the last window of warm-up."""
        tried, layout = engine.tried, engine.layout
        evaluations = (
            course.evaluations / (engine.program.new * layout.num_chains) * course.autocorrelation_time
        )
        each = max(
            NUMBER_SECONDS * (tried.work + COORDINATE_WORK * layout.size),
            (CALL_SECONDS + LOOP_SECONDS * layout.size) * (not tried.fixed_cost),
        )
        return cls(evaluations, each, evaluations * each * (request.target_ess or DEFAULT_ESS))

    def calls_for_field(self, run: Run, fixed_cost: bool) -> bool:
        """Whether to look for one now."""
        last = max(run.priced, LOOK_SECONDS / self.gradient_seconds)
        is_due = not run.priced or run.evaluations >= LOOK_AGAIN * last
        least = FIELD_EVALUATIONS if fixed_cost else LEAST_EVALUATIONS
        return bool(is_due and self.evaluations > least and self.seconds > FIELD_SECONDS)

    def calls_for_flow(self, run: Run, size: int, is_last: bool) -> bool:
        """Whether to fit one now. More draws give a better one, so it waits until they have cost as much."""
        fit = FIT_SECONDS * size
        has_waited = is_last or run.evaluations * self.gradient_seconds >= fit
        repays = self.evaluations > LEAST_EVALUATIONS and self.seconds > FLOW_SECONDS + fit / FIT_SHARE
        return bool(has_waited and repays and run.evaluations >= LOOK_AGAIN * run.flow_priced)

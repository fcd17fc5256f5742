"""Try a request, and then the remedies for it, until one converges."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxmc.diagnostics.series import Series
from jaxmc.functions.black_box import own_exceptions
from jaxmc.functions.precision import snapshot
from jaxmc.results.mixing import tabulate
from jaxmc.results.verdict import UNCHECKED
from jaxmc.sampling.attempt import Attempt
from jaxmc.sampling.request import Request, Resources
from jaxmc.sampling.result import Result


def fit(request: Request, resources: Resources) -> Result:
    """The first result that converges, or else the one that mixed best. Ctrl-C gives the best so far."""
    first = request._replace(init=snapshot(request.kernel.as_arrays("init", request.init), integers=False))
    best: Attempt | None = None
    pending, failed = [first], []
    while pending:
        attempt = Attempt(pending.pop(0), resources)
        try:
            with own_exceptions():
                attempt.run()
        except KeyboardInterrupt:
            if (result := attempt.result or (best.result if best else None)) is None:
                raise
            return replace(result, problems=[*(p for p in result.problems if p is not UNCHECKED), UNCHECKED])
        pending = [*attempt.remedies, *pending]
        if attempt.result is None:
            failed += [] if attempt.remedies else [type(attempt.request.kernel).__name__]
            continue
        if attempt.result.converged or any(problem.kind == "time" for problem in attempt.result.problems):
            best = attempt
            break
        best, worse = (attempt, best) if best is None or _worth(attempt) > _worth(best) else (best, attempt)
        failed += [type(worse.request.kernel).__name__] if worse else []
    assert best is not None and best.result is not None
    result = best.result
    if failed and not result.converged:
        result = replace(
            result, notes=[*result.notes, f"{' and '.join(dict.fromkeys(failed))} did no better."]
        )
    resources.journal.publish(best.chunks, result._without_draws, final=True)
    return result


def _worth(attempt: Any) -> float:
    """The least ESS of a result, for each of its problems."""
    result = attempt.result
    if result.log_density.shape[1] < 4:
        return 0.0
    return float(np.nanmin(tabulate(result.draws, [Series.ess_mean]), initial=np.inf)) / len(result.problems)

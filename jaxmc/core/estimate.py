"""A Monte Carlo estimate with its error."""

from typing import Any, NamedTuple


class Estimate(NamedTuple):
    """A `value` and its `standard_error`: numbers, arrays or pytrees of them."""

    value: Any
    standard_error: Any

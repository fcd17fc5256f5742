"""The few names that jaxmc needs from `jax.extend`, taken from where that package takes them.

Importing `jax.extend` loads Pallas, which adds to the key of every compiled function. All that a program had
compiled before it imported jaxmc would then be compiled again.
"""

from jax._src import source_info_util
from jax._src.core import Jaxpr, Literal, get_opaque_trace_state, jaxprs_in_params

__all__ = ["Jaxpr", "Literal", "get_opaque_trace_state", "jaxprs_in_params", "source_info_util"]

"""What a kernel carries from step to step, and what it reports about a step."""

from typing import NamedTuple

from jaxmc.core.module import Array, PyTree


class State(NamedTuple):
    """Where a chain is, with the values that the next step would otherwise compute again.

    Attributes:
        position: The point, on the user's scale.
        log_density: The log density there, plus the log Jacobian of any constraints.
        gradient: Its gradient in the free position, or None if the kernel uses none.
        unconstrained: The point on the real line, or None if there are no constraints.
    """

    position: PyTree
    log_density: Array
    gradient: PyTree = None
    unconstrained: PyTree = None

    @property
    def free(self) -> PyTree:
        """The point in the coordinates that kernels move in."""
        return self.position if self.unconstrained is None else self.unconstrained


class Info(NamedTuple):
    """What happened in a step. Under thinning it covers all the steps since the last kept draw.

    Attributes:
        acceptance_rate: The probability of accepting the proposal (the mean, under thinning).
        accepted: Whether the chain moved.
        diverging: Whether the integrator blew up.
        energy: Minus the log density of the new state, plus its kinetic energy where there is one.
        num_evaluations: How often the log density was evaluated.
    """

    acceptance_rate: Array
    accepted: Array
    diverging: Array
    energy: Array
    num_evaluations: Array

"""Carry the chains into the coordinates of a `Flow`, or of a better one."""

from jaxmc.adapt.base import Window
from jaxmc.adapt.controller import Moments
from jaxmc.base.arrays import flatten_chains
from jaxmc.core.state import State
from jaxmc.diagnostics.names import Names
from jaxmc.geometry import flow
from jaxmc.kernels.flow import Flow
from jaxmc.kernels.hmc import HMC
from jaxmc.sampling import fallbacks
from jaxmc.sampling.request import Request

MOST_COORDINATES = 1000
"""The search for parents tests every pair."""

OUTGROWN = 1.25
"""Chains may spread far further under a flow than they could before. It is fitted again at this factor."""


def may_flow(request: Request, size: int) -> bool:
    """Whether its kernel may be replaced by one with a new flow."""
    is_ours = (request.automatic and type(request.kernel) is HMC) or request.carried_into(Flow) is not None
    return is_ours and request.is_warm and request.flows > 0 and size <= MOST_COORDINATES


def is_outgrown(request: Request, moments: Moments) -> bool:
    """Whether it has a flow whose parents have left the draws that it was fitted to."""
    if (old := request.carried_into(Flow)) is None:
        return False
    return bool((moments.variance + moments.mean**2)[old.parents].max() > OUTGROWN**2)


def remedies(request: Request, window: Window, states: State) -> list[fallbacks.Remedy]:
    """A flow that is far better than the coordinates of these draws, if there is one, and the way back."""
    if (found := flow.fit(*window[:2], old := request.carried_into(Flow))) is None:
        return []
    chains = flatten_chains(states.free).astype(float)
    starts = found.backward(None, chains if old is None else old.forward(None, chains)[0])
    parents = Names.of_chains(states.free).listed(found.parents)
    note = f"The shape of the posterior varies with {parents}, so it was standardised."
    plain = request._replace(notes=request.notes[: -1 if old else None])
    remedy = fallbacks.using("StandardisedHMC", plain, note, starts, hierarchy=found)
    back = fallbacks.AS_ASKED | {"patient": request.patient, "doubts": request.doubts, "flows": 0}
    return [remedy | {"repairs": request.repairs, "flows": request.flows - 1}, *[back] * (old is None)]

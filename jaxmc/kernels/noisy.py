"""Any kernel, on a log density that is a random estimate."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.adapt.base import Adapter
from jaxmc.adapt.parts import EachPart
from jaxmc.base.module import Array, Module, PyTree
from jaxmc.core.composite import Composite, Report
from jaxmc.core.kernel import Kernel, draw_step
from jaxmc.core.metropolis import Proposal, metropolis
from jaxmc.core.noise import Noise, uniforms
from jaxmc.core.state import Info, State
from jaxmc.core.target import Target
from jaxmc.functions.user_code import call
from jaxmc.kernels.hmc import HMC


class WithKey(Module):
    """`function(position, key, *args)` as a plain log density, for the key whose raw data are `words`."""

    function: Callable[..., Any]
    words: Array

    def __call__(self, position: PyTree, *args: Any) -> Any:
        key = jax.random.wrap_key_data(jnp.asarray(self.words), impl="threefry2x32")
        return call(self.function, position, key, *args)


class Noisy(Composite):
    """Run `kernel` on `log_density(position, key, *args)`, which is a random estimate.

    Each chain keeps a key. A step proposes a new one, and then `kernel` moves with the key held fixed.

    With an exact kernel the new key has a Metropolis test. The chain is then exact if the exponential of the
    estimate is unbiased, as from importance sampling or a particle filter. This is the auxiliary
    pseudo-marginal method of Murray and Graham (2016), which any kernel can use, and which can be tuned.

    With an inexact kernel, such as `ULA`, every new key is accepted. That suits an estimate from a minibatch.

    Attributes:
        kernel: A kernel or a kernel class. It may be a composition.

    Example:
        >>> def estimate(x, key):
        ...     return -0.5 * x**2 + 0.5 * jax.random.normal(key)
        >>> kernel = jaxmc.Noisy(estimate, jaxmc.RandomWalk)
        >>> jaxmc.run(kernel, np.zeros(8), key=jax.random.key(0), num_steps=100).draws.shape
        (8, 100)

    References:
        Murray and Graham (2016), Pseudo-marginal slice sampling.
    """

    kernel: Any = HMC

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(kernel=self.adopt("kernel", [self.kernel])[0])
        if not isinstance(self.log_density, WithKey):
            self._set(log_density=WithKey(self.log_density, np.zeros(2, np.uint32)))

    @property
    def parts(self) -> Sequence[Kernel]:
        return (self.kernel,)

    @property
    def decides(self) -> bool | None:  # type: ignore[override]
        return self.exact or self.kernel.decides

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(kernel=parts[0])

    def aimed(self, target: Target, adapt: Callable[[Any], Any] | None = None) -> Self:
        if not isinstance(target.log_density, WithKey):
            raise TypeError("Noisy cannot be a part of another kernel. Make that kernel a part of Noisy.")
        return Kernel.aimed(self, target)

    def with_key(self, words: Array) -> Kernel:
        """The part, whose target is the estimate for one key."""
        estimate: Any = self.log_density
        return self.kernel.aimed(
            Target(estimate.replace(words=words), args=self.args, constraints=self.constraints)
        )

    def evaluate(self, free: PyTree) -> State:
        state = self.with_key(words := jnp.zeros(2, jnp.uint32)).evaluate(free)
        return state._replace(gradient=None, memory=(Report.at(state), words))

    def draw(self, key: jax.Array, state: State) -> Noise:
        (first, second, third), batch = jax.random.split(key, 3), state.log_density.shape
        own, shared = draw_step(self.kernel, first, state.memory[0].state)
        offer = (
            jax.random.bits(second, (*batch, 2), jnp.uint32),
            uniforms(third, batch, state.log_density.dtype),
        )
        return Noise((own, *offer), shared)

    def move(self, state: State, noise: Noise) -> tuple[State, Info]:
        (own, offered, uniform), (last, words) = noise.own, state.memory

        def at(words: Array) -> State:
            return self.with_key(words).evaluate(state.free)._replace(memory=words)

        start = at(offered)
        if self.exact:  # The old estimate is made again, in case the args have changed.
            start, _ = metropolis(at(words), Proposal(start), uniform, hamiltonian=False)
        report = Report.of(
            self.with_key(start.memory), start._replace(memory=last.state.memory), Noise(own, noise.shared)
        )
        info = report.info._replace(num_evaluations=report.info.num_evaluations + 1 + self.exact)
        return report.state._replace(gradient=None, memory=(report, start.memory)), info

    def real_leaves(self, position: PyTree) -> PyTree:
        return self.kernel.real_leaves(position)

    def displace(self, free: PyTree, offsets: PyTree) -> PyTree:
        return self.kernel.displace(free, offsets)

    def check(self, positions: PyTree) -> None:
        self.kernel.aimed(self).check(positions)

    def adapter(self) -> Adapter:
        return EachPart()

    def end_warmup(self, state: State) -> State:
        last, words = state.memory
        return state._replace(memory=(last._replace(state=self.kernel.end_warmup(last.state)), words))

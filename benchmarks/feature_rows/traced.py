"""Batches and derivatives of finite chains."""

import jax
import jax.numpy as jnp
import numpy as np
import quantecon as qe

from feature_rows.common import rows
from feature_rows.finite import batch, dense, of


def slope(function):
    return jax.jit(jax.grad(lambda p: function(p).ravel()[-1]))


def entry(function):
    return jax.jit(lambda p: function(p).ravel()[-1])


def solved(p):
    return jnp.linalg.solve(jnp.eye(len(p)) - p.T + 1, jnp.ones(len(p)))


GRAD, BATCHES = (dense, 5, 100, 500), (batch, (12_000, 9), (4000, 20), (1000, 50), (250, 100), (60, 200))
# fmt: off
rows(
    "traced",
    ("vmap of stationary", BATCHES, jax.jit(jax.vmap(of("stationary"))),
     "quantecon", lambda many: np.array([qe.gth_solve(p) for p in many])),
    ("vmap of hitting_time", (batch, (12_000, 9), (1000, 50)), jax.jit(jax.vmap(of("hitting_time", [0, 1]))),
     "NumPy", lambda p: np.linalg.solve(np.eye(p.shape[1] - 2) - p[:, 2:, 2:], np.ones(p.shape[1] - 2))),
    ("vmap of grad of stationary", (batch, (12_000, 9), (1000, 50)),
     jax.jit(jax.vmap(slope(of("stationary")))), "limit: its value", jax.jit(jax.vmap(of("stationary")))),
    ("vmap of grad of stationary", (batch, (12_000, 9), (1000, 50)),
     jax.jit(jax.vmap(slope(of("stationary")))), "JAX's solve", jax.jit(jax.vmap(slope(solved)))),
    ("grad of stationary", GRAD, slope(of("stationary")), "limit: its value", entry(of("stationary"))),
    ("grad of hitting_time", GRAD, slope(of("hitting_time", [0, 1])),
     "limit: its value", entry(of("hitting_time", [0, 1]))),
    ("grad of spectral_gap", (dense, 5, 100), slope(of("spectral_gap")),
     "JAX's eigvals", slope(lambda p: jnp.sort(abs(jnp.linalg.eigvals(p)))[-2])),
    ("jit of cheeger_bounds", (dense, 20, 500), jax.jit(of("cheeger_bounds")),
     "limit: eigh", jax.jit(jnp.linalg.eigh)),
)
# fmt: on

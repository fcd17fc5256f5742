"""Sample a Stan program, with Stan's own gradient."""

import dataclasses
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.base import arguments
from jaxmc.base.memory import check_fits
from jaxmc.base.optional import require
from jaxmc.functions.black_box import black_box
from jaxmc.functions.host_calls import on_host
from jaxmc.interop.model import Named, chain_by_chain, check_names, check_options
from jaxmc.interop.stan_rows import Rows
from jaxmc.interop.stan_transforms import guess_inverse
from jaxmc.sampling.result import Result
from jaxmc.sampling.sample import sample
from jaxmc.sampling.starts import NoStartError


def sample_stan(
    path: Any,
    data: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    key: jax.Array,
    init: Mapping[str, Any] | None = None,
    record: Callable[[Named], Any] | None = None,
    **options: Any,
) -> Result:
    """`sample` for a Stan program. The draws include transformed parameters and generated quantities.

    Args:
        path: A .stan file, or a model with BridgeStan's interface, which holds its data already.
        data: A dictionary, or a file in Stan's JSON format.
        init: Starting values for some or all of the parameters, on their own scale.
        record: A JAX function of the parameters, to keep in place of all the rest.
        options: Those of `sample`.

    Example:
        >>> import pathlib, tempfile
        >>> program = "data { real y; } parameters { real mu; } model { y ~ normal(mu, 1); }"
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = (path := pathlib.Path(folder, "model.stan")).write_text(program)
        ...     result = jaxmc.sample_stan(path, {"y": 3.0}, key=jax.random.key(0), progress=False)
        >>> round(float(result.draws["mu"].mean()))
        3

    References:
        Carpenter et al. (2017), Stan: a probabilistic programming language.
    """
    check_options(options)
    if record is not None:
        arguments.function("record", record)
    program = _Program(_built(path, data))
    density, names = black_box(program.evaluate, gradient=True, vectorized=True), program.names
    constrain = on_host(program.constrain, lambda x: jax.ShapeDtypeStruct((len(names),), x.dtype))

    def flat(position: Named) -> jax.Array:
        return jnp.concatenate([position[name].ravel() for name in program.free])

    def keep(position: Named) -> Any:
        values = constrain(flat(position))
        parameters = {name: values[places] for name, places in program.places.items()}
        return parameters if record is None else record(parameters)

    if (starts := options.get("starts")) is not None:
        rows = [program.start(each) for each in chain_by_chain(starts, program.places)]
        options["starts"] = jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
    # The digest ties a checkpoint to the program and its data.
    try:
        result = sample(
            lambda position, digest: density(flat(position)),
            program.start(init),
            key=key,
            args=(program.digest(),),
            record=keep,
            **options,
        )
    except NoStartError:
        raise ValueError(
            f"The program has no valid start. Pass init=. Stan said: {program.complaint}"
        ) from None
    return _completed(result, program) if record is None else result


class _Program:
    """A model with BridgeStan's interface, on rows of unconstrained points.

    Attributes:
        names, places: Those of the parameters' entries, and each parameter's columns among them.
        free: The number of unconstrained coordinates of each parameter.
        complaint: Why Stan last rejected a point.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.complaint = model, "the log density is not finite."
        if not model.param_unc_num():
            raise ValueError("The program has no parameter, so there is nothing to sample.")
        self.names, self.free = model.param_names(), Counter(map(_stem, model.param_unc_names()))
        self.places, self._rows = _places(self.names), Rows(model)

    def evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = np.empty(len(points)), np.empty(points.shape)
        for k in self._rows.gradients(points, values, gradients):
            try:
                values[k], _ = self.model.log_density_gradient(points[k], out=gradients[k])
            except RuntimeError as error:
                self.reject(error)
                values[k], gradients[k] = -np.inf, 0
        return values, gradients

    def constrain(self, points: np.ndarray) -> np.ndarray:
        values = np.empty((len(points), len(self.names)))
        for k in self._rows.parameters(points, values):
            try:
                self.model.param_constrain(points[k], out=values[k])
            except RuntimeError as error:
                # stanli runs the later blocks even here, and they may fail in warm-up.
                self.reject(error)
                values[k] = np.nan
        return values

    def complete(self, table: np.ndarray, seed: int) -> None:
        """Fill the rest of each row, which starts with the parameters."""
        model, values = self.model, table[:, : len(self.names)].copy()
        rng, left = model.new_rng(seed), np.ones(len(table), bool)

        def fill(row: np.ndarray, point: np.ndarray) -> None:
            model.param_constrain(point, include_tp=True, include_gq=True, rng=rng, out=row)

        if len(self.names) == self.free.total():
            points = guess_inverse(self.constrain, values)
            for k in np.flatnonzero(np.isfinite(points).all(1)):
                # Failures are left for below, as the guess may be their cause.
                with suppress(RuntimeError):
                    fill(table[k], points[k])
                    left[k] = False
            left |= ~np.isclose(table[:, : len(self.names)], values, rtol=1e-10, atol=0).all(1)
        for k in np.flatnonzero(left):
            try:
                fill(table[k], model.param_unconstrain(values[k]))
            except RuntimeError as error:  # As in Stan, a draw whose quantities fail has NaN for them.
                self.reject(error)
                table[k, len(self.names) :] = np.nan

    def start(self, init: Mapping[str, Any] | None) -> Named:
        point, places = np.zeros(self.free.total()), self.places
        if init is not None:
            check_names("init", init, places)
            values = self.model.param_constrain(point)
            for name, value in init.items():
                if np.shape(value) != places[name].shape:
                    raise ValueError(
                        f"init[{name!r}] must have shape {places[name].shape}, but has {np.shape(value)}."
                    )
                values[places[name]] = value
            try:
                point = self.model.param_unconstrain(values)
            except RuntimeError as error:
                raise ValueError(f"init does not fit the program. Stan said: {error}") from None
        pieces = np.split(point, np.cumsum(list(self.free.values()))[:-1])
        return {
            name: x[0] if name in places and not places[name].ndim else x
            for name, x in zip(self.free, pieces, strict=True)
        }

    def digest(self) -> np.ndarray:
        """Of the data, and of the log density at a few points. stanli keeps the program with the data."""
        points = np.random.default_rng(0).uniform(-1, 1, (4, self.free.total()))
        content = str(getattr(self.model, "data", "")).encode() + self.evaluate(points)[0].tobytes()
        return np.frombuffer(hashlib.sha256(content).digest(), np.uint32)

    def reject(self, error: RuntimeError) -> None:
        """Stan stops at an index out of range, and rejects the move at any other error."""
        self.complaint = str(error).strip()
        if "out of range" in self.complaint:
            raise IndexError(f"Stan said: {self.complaint}") from None


def _built(path: Any, data: Any) -> Any:
    if hasattr(path, "log_density_gradient"):
        if data is not None:
            raise TypeError("A BridgeStan model holds its data already, so leave out data.")
        return path
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be that of a .stan file, or a BridgeStan model, but is {path!r}.")
    stanli, _, stanio = (require(name, "sample_stan") for name in ("stanli", "bridgestan", "stanio"))
    if isinstance(data, str | os.PathLike):
        text = Path(data).read_text("utf-8-sig")
    elif data is None or hasattr(data, "items"):
        data = {} if data is None else dict(data.items())
        if masked := [name for name, value in data.items() if np.ma.is_masked(value)]:
            raise ValueError(f"data[{masked[0]!r}] has masked entries, and Stan has no missing values.")
        text = stanio.dump_stan_json(data)
    else:
        raise TypeError(
            f"data must be a dictionary or the path of a JSON file, but is a {type(data).__name__}."
        )
    Path(path).stat()
    try:
        return stanli.bridgestan_model(stan_file=os.fspath(path), data=text)
    except RuntimeError as error:
        raise ValueError(f"{path} does not compile, or the data do not fit it. Stan said: {error}") from None


def _completed(result: Result, program: _Program) -> Result:
    """With the transformed parameters and generated quantities. Each chain has its own random numbers."""
    model, (num_chains, length) = program.model, result.log_density.shape
    names = model.param_names(include_tp=True, include_gq=True)
    draws = {name: result.draws[name] for name in program.places}
    if len(names) > len(program.names):
        remedy = "Choose what to keep with record=."
        check_fits(
            "The transformed parameters and generated quantities",
            16 * num_chains * length * len(names),
            remedy,
        )
        table = np.empty((num_chains, length, len(names)))
        for name, places in program.places.items():
            table[..., places] = draws[name]
        seeds = np.random.default_rng(result.words[0]).integers(2**32, size=(num_chains,))
        for chain, seed in zip(table, seeds, strict=True):
            program.complete(chain, int(seed))
        draws |= {name: table[..., places] for name, places in _places(names).items() if name not in draws}
    annotations: Named = {"complete": partial(_completed, program=program)}
    if "log_lik" in draws:
        annotations["log_likelihood"] = lambda draws: {"log_lik": draws["log_lik"]}
    return dataclasses.replace(result, draws=draws, annotations=annotations)


def _stem(name: str) -> str:
    return name.replace(":", ".").partition(".")[0]


def _places(names: list[str]) -> dict[str, np.ndarray]:
    """The columns of each variable, in its shape. Parts of tuples and complex numbers are named apart."""
    entries: dict[str, dict[tuple[int, ...], int]] = {}
    for column, name in enumerate(names):
        words = name.replace(":", ".:").split(".")
        label = words[0] + "".join(w if w[0] == ":" else f".{w}" for w in words[1:] if not w.isdigit())
        entries.setdefault(label, {})[tuple(int(w) - 1 for w in words if w.isdigit())] = column
    places = {}
    for label, columns in entries.items():
        places[label] = np.zeros(np.max(list(columns), 0).astype(int) + 1, int)
        for index, column in columns.items():
            places[label][index] = column
    return places

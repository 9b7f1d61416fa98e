"""Kernels on some columns, on mapped points or on the globe, and from a user's function."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import namespace
from jaxkern.core.columns import Column
from jaxkern.core.inputs import as_inputs, as_rows, float_dtype, on_device, require
from jaxkern.core.parameters import Parameter, Scales, fixed, replace
from jaxkern.core.paths import describe
from jaxkern.core.statics import require_callable
from jaxkern.kernels.algebra import Wrapper
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.chains import Chain
from jaxkern.kernels.reading import as_keys, find, labelled, positions, require_numbers
from jaxkern.kernels.spectra import Frequencies, Source, Term
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import on_rows


class Mapped(Wrapper):
    """Another kernel, on mapped points."""

    def _terms(self, X: Array) -> list[Term]:
        return self.kernel._terms(self._map(X))

    def _start(self, scales: Scales) -> Self:
        X = on_rows(_mapped_rows, self, scales.X)
        return replace(self, kernel=self.kernel._start(scales._replace(X=X)))

    def _without_aliases(self, X: Array) -> Self:
        return replace(self, kernel=self.kernel._without_aliases(on_rows(_mapped_rows, self, X)))

    def _checked(self, X: Any, name: str, inner_name: str) -> Array:
        """The rows, once the inner kernel has checked its columns of them."""
        inner = self.kernel.check_inputs(self._map(X), inner_name)
        if any(jnp.issubdtype(rows.dtype, jnp.floating) for rows in (X, inner)):
            return as_inputs(X, name)
        return on_device(X, X.dtype)


@program
def _mapped_rows(kernel: Mapped, X: Array) -> Array:
    return kernel.kernel.check_inputs(kernel._map(X))


class Columns(Mapped):
    """A kernel on some of the columns, which are given by name or by number.

    Example:
        ```python
        additive = jk.Columns(jk.RBF(), [0, 1]) + jk.Columns(jk.Linear(), [2])
        on_a_frame = jk.Columns(jk.Matern32(), ["lon", "lat"])
        ```
    """

    indices: Any = eqx.field(static=True, converter=as_keys)
    # Where the names were found, when a table was last read.
    _found: tuple[int, ...] = eqx.field(static=True, default=(), init=False, repr=False)

    def __repr__(self) -> str:
        names = [key if isinstance(key, str) else None for key in self.indices]
        return describe(replace(self, kernel=labelled(self.kernel, names)))

    @property
    def _keys(self) -> tuple[str | int, ...]:
        return self.indices

    @property
    def _positions(self) -> tuple[int, ...]:
        return positions(self.indices, self._found, "Columns")

    def _bound(self, columns: Sequence[Column]) -> Self:
        return replace(self, _found=find(self.indices, columns, "Columns"))

    def _selected(self, columns: Sequence[Any]) -> list[Any]:
        """The entries for the chosen columns, or none if they are not all there."""
        places = self._found or self.indices
        is_there = all(isinstance(i, int) and -len(columns) <= i < len(columns) for i in places)
        return [columns[i] for i in places] if is_there else []

    def _map(self, X: Array) -> Array:
        if not all(-X.shape[1] <= i < X.shape[1] for i in self._positions):
            raise ValueError(
                f"indices is {self.indices}, but the inputs have shape {X.shape}. Columns count "
                f"from 0 to {X.shape[1] - 1}."
            )
        return X[:, np.array(self._positions)]

    def _smoothness_along(self, d: int) -> Array:
        columns = self._map(np.arange(d)[None])[0]  # type: ignore[arg-type]
        inner = self.kernel._smoothness_along(len(columns))
        return namespace(inner).where(np.arange(d)[:, None] == columns, inner, np.inf).min(axis=1)

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        columns = self._map(jnp.arange(d)[None])[0]
        omega, amplitude = self.kernel._spectrum(source, len(columns))
        return jnp.zeros((source.count, d), omega.dtype).at[:, columns].add(omega), amplitude

    def _markov(self) -> list[Chain]:
        is_repeated = len(set(self.indices)) < len(self.indices)
        return Kernel._markov(self) if is_repeated else self.kernel._markov()

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return self.kernel._coordinates(self._map(X), tuple(names[i] for i in self._positions))

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        return self.kernel._grouped_by(own) if (own := self._selected(columns)) else []

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """The inner kernel checks its own columns, and integers stay so if it keeps them."""
        return self._checked(as_rows(X, name), name, f"{name}[:, {list(self.indices)}]")


class Warped(Mapped):
    """k(φ(x), φ(z)), where φ maps one point to a scalar or a vector.

    φ is any callable. The arrays of an equinox module are trained with the kernel's. It runs
    once for each point, not for each pair.

    Example:
        ```python
        on_log_scale = jk.Warped(jk.Matern32(), jnp.log)
        ```
    """

    feature_map: Callable[[Array], Array]

    def _check(self) -> None:
        super()._check()
        require_callable(self.feature_map, "feature_map", "of one point")

    def _bound(self, columns: Sequence[Column]) -> Self:
        return self  # the map may read codes, as an embedding does

    def _map(self, X: Array) -> Array:
        mapped = jax.vmap(lambda x: jnp.atleast_1d(jnp.asarray(self.feature_map(x))))(X)
        if mapped.ndim != 2:
            raise ValueError(
                f"feature_map returned shape {mapped.shape[1:]} for a point of shape "
                f"{X.shape[1:]}, but must return a scalar or a vector."
            )
        return mapped.astype(float_dtype(X))


# Names of columns, in which the word stands alone: as in pickup_lat or decimalLatitude.
_WORD = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{})(?![a-z])|^(?i:{})$"
_NORTH = re.compile(_WORD.format("lat|latitude", "y"))
_EAST = re.compile(_WORD.format("lon|lng|long|longitude", "x"))


class Geographic(Mapped):
    """`kernel` on the 3-D positions of points that are given as (longitude, latitude) in degrees.

    Distances are chords, so any kernel on three columns stays positive definite, across the date
    line and at the poles. A chord is within 0.1% of its arc up to 1,000 km on the Earth.

    Attributes:
        kernel: A kernel on three columns, whose lengthscale is in the units of the radius.
        radius: That of the sphere, which is not trained. By default the Earth's, in kilometres.

    Example:
        ```python
        k = jk.Geographic(jk.Matern32(lengthscale=500.0))
        k([179.5, -17.0], [-179.5, -17.0])  # 106 km apart
        ```
    """

    radius: Parameter = fixed(default=6371.0)

    def _check(self) -> None:
        super()._check()
        if getattr(self.radius, "shape", None) != ():
            raise ValueError(f"radius is {self.radius!r}, but must be one positive number.")
        require(self.radius, lambda radius: radius > 0, "radius", "positive")

    def _bound(self, columns: Sequence[Column]) -> Self:
        require_numbers(self, columns)
        names = [column.name or "" for column in columns]
        if len(names) == 2 and (_NORTH.search(names[0]) or _EAST.search(names[1])):
            raise ValueError(
                f"Geographic takes a longitude and then a latitude, but the columns are {names}. "
                f"Use Columns(Geographic(kernel), {names[::-1]})."
            )
        return self

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Rows of a longitude and a latitude."""
        if (X := as_inputs(X, name)).shape[1] != 2:
            raise ValueError(
                f"{name} has shape {X.shape}, but Geographic takes two columns: longitude and "
                "latitude, in degrees. Select them with Columns(kernel, indices)."
            )
        rule = "a latitude from −90 to 90 degrees. Longitude comes first"
        require(X, lambda rows: abs(rows) <= [float("inf"), 90], name, rule)
        return X

    def _map(self, X: Array) -> Array:
        # Points that are the same get the same bits: ±180°, and every longitude at a pole.
        longitude, latitude = self.check_inputs(X).T
        longitude -= 360 * jnp.round(longitude / 360)
        east = jnp.radians(jnp.where(longitude >= 180, longitude - 360, longitude))
        ring = jnp.sin(jnp.radians(90 - jnp.where(latitude < 0, -latitude, latitude)))
        unit = ring * jnp.cos(east), ring * jnp.sin(east), jnp.sin(jnp.radians(latitude))
        valid = (jnp.abs(latitude) <= 90) & (self.radius > 0)
        radius = (self.radius * jnp.where(valid, 1, jnp.nan)).astype(X.dtype)
        return radius[:, None] * jnp.stack(unit, axis=1)

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return self.kernel._coordinates(self._map(X), tuple((*names, axis) for axis in "xyz"))


class FunctionKernel(Kernel):
    """`fn(params, x, z)`, where `params` is any pytree and is trained without constraints.

    Example:
        ```python
        def cosine(params, x, z):
            return jnp.cos(params["frequency"] * jnp.sum(x - z))

        k = jk.FunctionKernel(cosine, {"frequency": 3.0})
        ```
    """

    fn: Callable[[Any, Array, Array], Array]
    params: Any = None

    def _check(self) -> None:
        require_callable(self.fn, "fn", "fn(params, x, z)")

    def _bound(self, columns: Sequence[Column]) -> Self:
        return self  # the function may read codes

    def __call__(self, x: Array, z: Array) -> Array:
        return self.fn(self.params, x, z)

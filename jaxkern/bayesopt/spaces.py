"""Search spaces: what `bounds` may be, and how users' points become rows of codes and back."""

import abc
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Float

from jaxkern.bayesopt.variables import Cube, Real, Variable, from_unit, is_inside, to_unit
from jaxkern.core.arrays import is_traced, namespace
from jaxkern.core.inputs import as_numbers, require


def floats(array: Any) -> Any:
    """A copy in NumPy's float64, unless it is traced."""
    return array.astype(float) if is_traced(array) else np.array(array, float)


class Space(abc.ABC):
    """The points that a search may try. Inside it, a point is a row with each variable's code."""

    cube: Cube

    @abc.abstractmethod
    def read(self, points: Any, name: str) -> Float[np.ndarray, "n d"]:
        """A user's points, checked."""

    @abc.abstractmethod
    def written(self, X: Float[np.ndarray, "n d"]) -> Any:
        """The points as a user gets them. They share no memory with X."""

    @abc.abstractmethod
    def to_cube(self, X: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The places of the points."""

    @abc.abstractmethod
    def from_cube(self, U: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The points at these places."""


class Positional(Space):
    """Real variables between limits, which may be traced. A point is an array."""

    def __init__(self, bounds: Any) -> None:
        bounds = floats(as_numbers(bounds, "bounds"))
        if bounds.ndim not in (1, 2) or bounds.shape[-1] != 2 or bounds.size == 0:
            raise ValueError(
                f"bounds has shape {bounds.shape}, but must have shape (d, 2): a row of a lower "
                "and an upper limit for each variable. Or give a dict of Real, Integer and Choice."
            )
        bounds = bounds.reshape(-1, 2)
        rule = "below the upper limit beside it; hold a fixed variable inside the objective"
        require(bounds, lambda b: (b[:, 0] < b[:, 1])[:, None], "bounds", rule)
        self.low, self.high = bounds.T
        self.cube = Cube((Real(0, 1),) * len(bounds))

    def read(self, points: Any, name: str) -> Any:
        X, d = floats(as_numbers(points, name)), len(self.low)
        X = X.reshape(-1, d) if X.size == 0 or X.ndim == 1 and d == 1 else X
        if X.shape[1:] != (d,):
            raise ValueError(
                f"{name} has shape {X.shape} and bounds has shape {(d, 2)}, but {name} must have "
                f"shape (n, {d}). One point x is [x]."
            )
        if not is_traced(self.low):
            rule = "within bounds: widen them, or drop the row"
            require(X, lambda X: is_inside(self.to_cube(X)), name, rule)
        return X

    def written(self, X: Any) -> Any:
        return X.copy()

    def to_cube(self, X: Any) -> Any:
        return to_unit(X, self.low, self.high)

    def from_cube(self, U: Any) -> Any:
        X = from_unit(U, self.low, self.high)
        return namespace(X).where(self.low < self.high, X, np.nan)


class Named(Space):
    """Variables of any kind, by name. A point is a dict."""

    def __init__(self, bounds: Mapping[str, Variable]) -> None:
        if not bounds:
            raise ValueError("bounds is an empty dict, but must name at least one variable.")
        for name, variable in bounds.items():
            if not isinstance(variable, Variable):
                raise ValueError(
                    f"bounds[{name!r}] is {variable!r}, but must be Real(lower, upper), "
                    "Integer(lower, upper) or Choice(values), from jaxkern.bayesopt."
                )
        self.variables, self.cube = dict(bounds), Cube(tuple(bounds.values()))

    def read(self, points: Any, name: str) -> np.ndarray:
        frame = nw.from_native(points, eager_only=True, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            wanted = [column for column in frame.columns if column in self.variables]
            columns = {column: frame.get_column(column).to_list() for column in wanted}
            points = [{key: cells[i] for key, cells in columns.items()} for i in range(len(frame))]
        rows: list[Any] = list(points) if isinstance(points, Iterable) else [None]
        if not all(isinstance(row, Mapping) for row in rows):
            raise ValueError(
                f"{name} is {reprlib.repr(points)}, but where bounds is a dict it must be a list "
                "of dicts, or a frame with a column for each variable. One point x is [x]."
            )
        codes = [
            [self._code(row, key, f"at row {i}", name) for key in self.variables]
            for i, row in enumerate(rows)
        ]
        return np.array(codes, float).reshape(-1, len(self.variables))

    def _code(self, point: Mapping[str, Any], key: str, place: str, name: str) -> float:
        if key not in point:
            raise ValueError(
                f"{name} has no {key!r} {place}, but must have a value for every variable: "
                f"{list(self.variables)}."
            )
        if (code := self.variables[key]._code(point[key])) is None:
            raise ValueError(
                f"{name} has {point[key]!r} for {key!r} {place}, but must have a value of "
                f"{self.variables[key]!r}: widen that, or drop the row."
            )
        return code

    def written(self, X: np.ndarray) -> list[dict[str, Any]]:
        return [
            {
                key: np.nan if np.isnan(code) else variable._value(code)
                for (key, variable), code in zip(self.variables.items(), row, strict=True)
            }
            for row in X
        ]

    def to_cube(self, X: np.ndarray) -> np.ndarray:
        return self.cube.of(X)

    def from_cube(self, U: np.ndarray) -> np.ndarray:
        return self.cube.codes(U)


def as_space(bounds: Any, *, traced: bool) -> Space:
    """The space that a user's `bounds` describes, for a call that may be `traced`."""
    if not isinstance(bounds, Mapping):
        return Positional(bounds)
    if traced:
        raise ValueError(
            "bounds is a dict, whose points are Python values, so the call cannot be traced. "
            "Under jit or vmap, give bounds as an array of shape (d, 2)."
        )
    return Named(bounds)

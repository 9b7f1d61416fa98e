"""Search spaces and the evaluations in them: how what users hand in becomes rows of numbers."""

import abc
import numbers
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool, Float

from jaxkern.bayesopt.variables import Cube, Real, Variable, from_unit, is_inside, to_unit
from jaxkern.core.arrays import is_traced, namespace
from jaxkern.core.frames import require_same_rows
from jaxkern.core.inputs import as_numbers, require, unmasked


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


# The evaluations so far.


class History(NamedTuple):
    """Points as rows of codes, and what was measured at each."""

    X: Float[np.ndarray, "n d"]
    y: Float[np.ndarray, " n"]
    constraints: Float[np.ndarray, "n c"]

    @property
    def succeeded(self) -> Bool[np.ndarray, " n"]:
        """Which rows have a finite value, and no constraint that is NaN or −inf."""
        return (abs(self.y) < np.inf) & (self.constraints > -np.inf).all(axis=1)

    @property
    def feasible(self) -> Bool[np.ndarray, " n"]:
        """Which rows succeeded and meet every constraint."""
        return self.succeeded & (self.constraints >= 0).all(axis=1)

    def first(self, n: int) -> "History":
        """The history as it was after n evaluations."""
        return History(*(part[:n] for part in self))

    def plus(self, x: np.ndarray, returned: Any) -> "History":
        """The history with what the objective `returned` at x."""
        row = x, *_as_outcome(returned, self.constraints.shape[1])
        return History(
            *(np.concatenate([a, np.array([b])]) for a, b in zip(self, row, strict=True))
        )


def _as_measured(values: Any, name: str) -> Any:
    try:
        if is_traced(values):
            return floats(jnp.asarray(values))
        values = np.asarray(unmasked(values))
        return values.astype(float, casting="unsafe" if values.dtype == object else "same_kind")
    except (TypeError, ValueError) as error:
        message = f"{name} must hold real numbers, with NaN for a failure: {error}"
        raise ValueError(message) from error


def _signed(constraints: Any) -> Any:
    """The constraints with 1 for each True and −1 for each False, which as zero would hold.

    It goes entry by entry, because booleans that share an array with numbers become numbers.
    """
    frame = nw.from_native(constraints, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        constraints = frame.rows()
    if isinstance(constraints, list | tuple):
        return list(map(_signed, constraints))
    array = constraints if is_traced(constraints) else np.asanyarray(constraints)
    if array.dtype == object and array.ndim > 0:
        return _signed(array.tolist())
    return 2.0 * array - 1 if array.dtype == bool else constraints


def _as_constraints(constraints: Any, n: int, c: int | None) -> Any:
    if constraints is None:
        if n and c:
            raise ValueError(
                f"n_constraints is {c}, so the {n} rows of X need constraints= too, of shape "
                f"({n}, {c})."
            )
        return np.zeros((n, c or 0))
    found = _as_measured(_signed(constraints), "constraints")
    if found.shape == (n,):
        found = found[:, None] if n else np.zeros((0, c or 0))
    if found.ndim != 2 or len(found) != n or c not in (None, found.shape[1]):
        columns, each = ("c", "constraint") if c is None else (c, "of n_constraints")
        raise ValueError(
            f"constraints has shape {found.shape}, but must have shape ({n}, {columns}): a row for "
            f"each row of X, and a column for each {each}."
        )
    return found


def as_history(space: Space, X: Any, y: Any, constraints: Any, c: int | None = None) -> History:
    """A user's earlier evaluations, with c constraints if that is given."""
    if (X is None) != (y is None):
        raise ValueError("Only one of X and y is given, but earlier evaluations need both.")
    require_same_rows(X=X, y=y, constraints=constraints)
    X, y = space.read([] if X is None else X, "X"), _as_measured([] if y is None else y, "y")
    if y.shape not in ((len(X),), (len(X), 1)):
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}, but y must have shape ({len(X)},)."
        )
    return History(X, y.reshape(-1), _as_constraints(constraints, len(X), c))


def _numbers(value: Any) -> np.ndarray | None:
    """A vector of the real numbers in `value`, or None if it holds anything else."""
    try:
        array = np.asarray(float(value) if isinstance(value, numbers.Real) else unmasked(value))
    except ValueError:
        return None
    return array.astype(float).ravel() if np.can_cast(array.dtype, float, "same_kind") else None


def _as_outcome(returned: Any, c: int) -> tuple[float, np.ndarray]:
    is_pair = c > 0 and isinstance(returned, tuple | list) and len(returned) == 2
    value, constraints = returned if is_pair else (returned, [])
    value, constraints = _numbers(value), _numbers(_signed(constraints))
    if value is not None and len(value) == 1:
        if constraints is not None and len(constraints) == c:
            return value[0], constraints
        if not np.isfinite(value[0]) and (
            constraints is None or not np.isfinite(constraints).any()
        ):
            return value[0], np.full(c, np.nan)  # a failure need not measure them
    if c:
        raise ValueError(
            f"f returned {returned!r}, but with n_constraints={c} must return a pair: one real "
            f"number and a sequence of {c}. For a failure, NaN alone will do."
        )
    raise ValueError(
        f"f returned {returned!r}, but must return one real number, or NaN. For a pair of a value "
        "and constraints, give n_constraints."
    )

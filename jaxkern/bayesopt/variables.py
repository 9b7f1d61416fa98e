"""The kinds of variable. Each value has a number, its code, and a place in the unit interval."""

import abc
import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.core.arrays import namespace

_SLACK = 1e-6  # of the range: how far outside it rounding may have put a value
_APART = 0.5  # the distance between two categories, about that of two random places in [0, 1]


def to_unit(x: Any, low: Any, high: Any, log: bool = False) -> Any:
    """How far x lies along the way from `low` to `high`."""
    if log:
        x, low, high = map(np.log, (x, low, high))
    return (x - low) / (high - low)


def from_unit(u: Any, low: Any, high: Any, log: bool = False) -> Any:
    """The inverse of `to_unit`. The ends are exact."""
    x = low ** (1 - u) * high**u if log else low * (1 - u) + high * u
    return namespace(x).clip(x, low, high)


def is_inside(u: Any) -> Any:
    """Whether a place is in the unit interval, but for rounding."""
    return (u >= -_SLACK) & (u <= 1 + _SLACK)


class Variable(abc.ABC):
    """One axis of a search. Codes and places come as vectors."""

    _is_ordered: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def _codes(self) -> range | None:
        """Every code, if they can be counted."""

    @abc.abstractmethod
    def _code(self, value: Any) -> float | None:
        """A user's value as a number, or None if this variable has no such value."""

    @abc.abstractmethod
    def _value(self, code: float) -> Any:
        """The inverse of `_code`."""

    @property
    @abc.abstractmethod
    def _axis(self) -> tuple[float, float, bool]:
        """The codes at the ends of the unit interval, and whether it spaces their logarithms."""

    def _to_unit(self, codes: Any) -> Any:
        return to_unit(codes, *self._axis)

    def _from_unit(self, u: Any) -> Any:
        x, codes = from_unit(u, *self._axis), self._codes
        return x if codes is None else np.clip(np.round(x), codes[0], codes[-1])

    def _features(self, u: Any) -> Any:
        """The columns that the model sees, each in the unit interval."""
        return u[:, None]


def _as_real(value: Any) -> float:
    """A finite number as a float, and anything else as NaN."""
    if getattr(value, "shape", None) == () and not np.ma.is_masked(value):
        value = value.item()
    is_number = isinstance(value, numbers.Number) and not isinstance(value, complex)
    return float(value) if is_number and math.isfinite(value) else math.nan  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Range(Variable):
    lower: Any
    upper: Any
    log: bool = dataclasses.field(default=False, kw_only=True)

    def _hold_limits(self, holds: Any, rule: str) -> None:
        for name in ("lower", "upper"):
            given = getattr(self, name)
            described = f"{type(self).__name__}'s {name} is {given!r}"
            if not holds(limit := _as_real(given)):
                raise ValueError(f"{described}, but must be {rule}.")
            if self.log and limit <= 0:
                raise ValueError(f"{described}, but must be positive with log=True.")
            object.__setattr__(self, name, self._value(limit))


class Real(_Range):
    """A number from `lower` to `upper`, both included. The objective gets a `float`.

    Attributes:
        lower: The least value.
        upper: The greatest value.
        log: Search the logarithm, for a positive variable that spans orders of magnitude.

    Example:
        ```python
        space = {"rate": jk.bayesopt.Real(1e-5, 1.0, log=True)}
        jk.bayesopt.suggest(jax.random.key(0), [], [], space)["rate"]
        ```
    """

    _codes = None

    def __init__(self, lower: float, upper: float, *, log: bool = False) -> None:
        super().__init__(lower, upper, log=bool(log))
        self._hold_limits(math.isfinite, "a finite number")
        if self.lower >= self.upper:
            raise ValueError(
                f"Real's lower is {lower!r}, but must be below its upper, {upper!r}. For a fixed "
                "value use Choice([value])."
            )

    def _code(self, value: Any) -> float | None:
        with np.errstate(all="ignore"):
            return code if is_inside(self._to_unit(code := _as_real(value))) else None

    def _value(self, code: float) -> float:
        return float(code)

    @property
    def _axis(self) -> tuple[float, float, bool]:
        return self.lower, self.upper, self.log


class Integer(_Range):
    """A whole number from `lower` to `upper`, both included. The objective gets an `int`.

    Attributes:
        lower: The least value.
        upper: The greatest value.
        log: Search the logarithm, for a positive variable that spans orders of magnitude.
    """

    def __init__(self, lower: int, upper: int, *, log: bool = False) -> None:
        super().__init__(lower, upper, log=bool(log))
        self._hold_limits(lambda v: abs(v) < 2**52 and v % 1 == 0, "a whole number within ±2⁵²")
        if self.lower > self.upper:
            raise ValueError(
                f"Integer's lower is {lower!r}, but must be at most its upper, {upper!r}."
            )

    @property
    def _codes(self) -> range:
        return range(self.lower, self.upper + 1)

    def _code(self, value: Any) -> float | None:
        code = _as_real(value)
        return code if self.lower <= code <= self.upper and code % 1 == 0 else None

    def _value(self, code: float) -> int:
        return int(code)

    @property
    def _axis(self) -> tuple[float, float, bool]:
        return self.lower - 0.5, self.upper + 0.5, self.log


def _identity(value: Any) -> Any:
    """What a value is known by. A frame may turn a tuple into a list, and None into NaN or NA."""
    value = value.tolist() if hasattr(value, "shape") and hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    if isinstance(value, Mapping):
        return frozenset((name, _identity(entry)) for name, entry in value.items())
    if isinstance(value, float) and math.isnan(value) or type(value).__name__ == "NAType":
        return None
    try:
        hash(value)
    except TypeError:
        return type(value), repr(value)
    return value


@dataclasses.dataclass(frozen=True)
class Choice(Variable):
    """One of some values that have no order. The objective gets the value itself.

    Attributes:
        values: Different Python objects, such as strings, None, tuples or functions.

    Example:
        ```python
        space = {"solvent": jk.bayesopt.Choice(["water", "ethanol", "acetone"])}
        jk.bayesopt.suggest(jax.random.key(0), [], [], space, batch_size=2)
        ```
    """

    values: Sequence[Any]

    _is_ordered: ClassVar[bool] = False

    def __post_init__(self) -> None:
        given: Any = self.values
        # A set's order changes from one process to the next, and a search would not resume.
        if not isinstance(given, Iterable) or isinstance(given, str | bytes | Set | Mapping):
            raise ValueError(f"Choice's values is {given!r}, but must be a list of the values.")
        values = tuple(given.tolist() if hasattr(given, "tolist") else given)
        object.__setattr__(self, "values", values)
        if not values or len(self._places) < len(values):
            raise ValueError(
                f"Choice's values is {list(values)!r}, but must be one or more values, no two of "
                "which are equal."
            )

    @functools.cached_property
    def _places(self) -> dict[Hashable, int]:
        return {_identity(value): code for code, value in enumerate(self.values)}

    @property
    def _codes(self) -> range:
        return range(len(self.values))

    def _code(self, value: Any) -> float | None:
        return self._places.get(_identity(value))

    def _value(self, code: float) -> Any:
        return self.values[int(code)]

    @property
    def _axis(self) -> tuple[float, float, bool]:
        return -0.5, len(self.values) - 0.5, False

    def _features(self, u: Any) -> Any:
        return (self._from_unit(u)[:, None] == np.array(self._codes)) * _APART / math.sqrt(2)


# The unit cube in which every search runs, with the places that its discrete variables allow.


@dataclasses.dataclass(frozen=True)
class Cube:
    """A column for each variable. Points may be traced only where all variables are `Real`."""

    variables: tuple[Variable, ...]

    @property
    def real(self) -> Bool[np.ndarray, " d"]:
        """Which variables are continuous."""
        return np.array([variable._codes is None for variable in self.variables])

    @property
    def ordered(self) -> Bool[np.ndarray, " d"]:
        """Which variables have values between their values."""
        return np.array([variable._is_ordered for variable in self.variables])

    @property
    def owners(self) -> np.ndarray:
        """The variable that each column of `features` is about."""
        widths = [variable._features(np.zeros(1)).shape[1] for variable in self.variables]
        return np.repeat(np.arange(len(widths)), widths)

    def of(self, codes: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The places of some codes."""
        return np.stack([v._to_unit(x) for v, x in zip(self.variables, codes.T, strict=True)], 1)

    def codes(self, U: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The codes that are nearest to some places."""
        return np.stack([v._from_unit(u) for v, u in zip(self.variables, U.T, strict=True)], 1)

    def snapped(self, U: Any) -> Any:
        """The nearest places that the variables can take."""
        return U if self.real.all() else np.where(self.real, U, self.of(self.codes(U)))

    def features(self, U: Any) -> Any:
        """What the model sees: ordered variables as they are, and a column for each category."""
        if self.ordered.all():
            return U
        pairs = zip(self.variables, U.T, strict=True)
        return namespace(U).hstack([variable._features(u) for variable, u in pairs])

    def unvisited(self, U: Any, visited: Any) -> Float[np.ndarray, "m d"]:
        """A place that is not among the visited rows of U: one row if the space is finite and has
        such a place, and otherwise none."""
        found = []
        if not self.real.any():
            seen = set(map(tuple, self.codes(U[visited])))
            # More values of one variable than there are visits always hold a new one.
            axes = [(variable._codes or ())[: len(seen) + 1] for variable in self.variables]
            found = list(
                itertools.islice((x for x in itertools.product(*axes) if x not in seen), 1)
            )
        return self.of(np.array(found, float).reshape(-1, len(self.variables)))

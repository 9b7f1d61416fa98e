"""The evaluations so far, and the checks of what users and their objectives hand in."""

import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jaxtyping import Bool, Float

from jaxkern.bayesopt.spaces import Space, floats
from jaxkern.core.arrays import is_traced
from jaxkern.core.inputs import unmasked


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

"""Bounds on parameters, by a smooth map that any optimiser can work through.

Inside the bounds it is the identity. Within a margin of one it bends into a parabola, whose vertex
is the bound, and beyond that it is mirrored. So an optimum on a bound is a stationary point too.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.dates import durations_in_days
from jaxkern.core.parameters import Role, roles
from jaxkern.core.paths import ENTRY, at_path


class Box(NamedTuple):
    """The bounds of one leaf: as given, and unconstrained with a margin for each entry."""

    given: tuple[Array, Array]
    lower: Array
    upper: Array
    margin: Array

    def folded(self, u: Array) -> Array:
        """The point within the bounds that any u stands for."""
        xp, (_, lower, upper, margin) = namespace(u, self.lower), self
        low, high, is_zero = lower - margin, upper + margin, u == -np.inf
        u = xp.where(is_zero, lower, u)
        u = xp.where(u < low, 2 * low - u, u)
        period = xp.where(high > low, 2 * (high - low), 1)
        beyond = xp.maximum(u - high, 0) % period
        u = xp.where(u > high, high - xp.minimum(beyond, period - beyond), u)
        for bound, room, sign in [(lower, u - low, 1), (upper, high - u, -1)]:
            bend = xp.clip(room, 0, 2 * margin) ** 2 / xp.where(margin > 0, 4 * margin, 1)
            u = xp.where((room < 2 * margin) | (margin == 0), bound + sign * bend, u)
        return xp.where(is_zero, -np.inf, u)

    def unfolded(self, raw: Array) -> Array:
        """The inverse of `folded`, kept off the vertices, which no gradient would leave."""
        xp, (_, lower, upper, margin) = namespace(raw, self.lower), self
        u = inside = xp.clip(raw, lower + margin / 16, upper - margin / 16)
        for bound, room, sign in [(lower, inside - lower, 1), (upper, upper - inside, -1)]:
            bend = 2 * xp.sqrt(margin * xp.minimum(room, margin)) - margin
            u = xp.where(room < margin, bound + sign * bend, u)
        return xp.where(raw == -np.inf, raw, u)

    def snapped(self, value: Array, role: Role) -> Array:
        """A fitted value in natural units, or the bound itself where it has all but reached it."""
        xp = namespace(value, self.lower)
        with np.errstate(divide="ignore"):
            raw = xp.log(value) if role.positive else value
        near = self.margin * np.finfo(value.dtype).eps ** 0.25 * 4
        at_upper = xp.where(raw >= self.upper - near, self.given[1], value)
        return xp.where((raw <= self.lower + near) & (raw > -np.inf), self.given[0], at_upper)


class Opened(Box):
    """A box whose map is one to one, so that a density can be integrated through it.

    It is the identity well inside the bounds, and nears each of them as an exponential does.
    """

    __slots__ = ()

    @property
    def _width(self) -> Array:
        """That of the bends. It is positive even where equal bounds hold an entry."""
        xp, room = namespace(self.margin), self.upper - self.lower
        return xp.where(room > 0, xp.minimum(5 * self.margin, room / 4), 1)

    def folded(self, u: Array) -> Array:
        """lower + w·softplus((u − lower) / w) − w·softplus((u − upper) / w)."""
        xp, w, is_zero = namespace(u, self.lower), self._width, u == -np.inf
        u = xp.where(is_zero, self.lower, u)
        low, high = (xp.log1p(xp.exp(-abs(u - end) / w)) for end in (self.lower, self.upper))
        return xp.where(is_zero, -np.inf, xp.clip(u, self.lower, self.upper) + w * (low - high))

    def unfolded(self, raw: Array) -> Array:
        """The inverse of `folded`, a little way inside the bounds."""
        xp, w = namespace(raw, self.lower), self._width
        rooms = (xp.maximum(room / w, 1e-6) for room in (raw - self.lower, self.upper - raw))
        low, high = (xp.log(-xp.expm1(-room)) for room in rooms)
        u = xp.clip(raw, self.lower, self.upper) + w * (low - high)
        return xp.where(raw == -np.inf, raw, u)

    def log_slope(self, u: Array) -> Any:
        """That of `folded`, but for a constant."""
        rooms = u - self.lower, self.upper - u
        return -sum(np.logaddexp(0, -room / self._width) for room in rooms)


def _as_pair(pair: Any, path: str, shape: tuple[int, ...]) -> list[Any]:
    try:
        lower, upper = map(durations_in_days, pair)
        xp = namespace(*jax.tree.leaves((lower, upper)))
        ends = (-np.inf if lower is None else lower, np.inf if upper is None else upper)
        lower, upper = to_host([xp.broadcast_to(xp.asarray(end, float), shape) for end in ends])
        if is_traced(lower, upper) or np.all(
            (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        ):
            return [lower, upper]
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"bounds[{path!r}] is {pair!r}, but must be (lower, upper) in that order, each None, a "
        f"number, or an array of shape {shape}."
    )


def _chosen(model: Any, path: str) -> tuple[int, Any]:
    """The number of the leaf that a path names, and which of its entries."""
    leaves, structure = jax.tree.flatten(model)
    numbered, entry = jax.tree.unflatten(structure, range(len(leaves))), ENTRY.fullmatch(str(path))
    if entry and entry[1] and isinstance(i := at_path(numbered, entry[1], "bounds"), int):
        index, shape = tuple(map(int, entry[2].split(","))), leaves[i].shape
        if len(index) > len(shape) or any(j >= n for j, n in zip(index, shape, strict=False)):
            raise ValueError(f"bounds has {path!r}, but {entry[1]} has shape {shape}.")
        chosen = np.zeros(shape, bool)
        chosen[index] = True
        return i, chosen
    found = at_path(numbered, path, "bounds")
    if type(found) is not int:
        raise ValueError(f"bounds has {path!r}, but that is no parameter that fit trains.")
    return found, True


def as_boxes(bounds: Any, model: Any, units: list[Any]) -> tuple[Box | None, ...]:
    """A user's bounds as a box or None for each leaf. `units` are their sizes, or None if held."""
    if not isinstance(bounds, Mapping):
        raise ValueError(
            f"bounds is {bounds!r}, but must be a dict, as {{'kernel.lengthscale': (0.1, 10)}} is."
        )
    leaves, ends = jax.tree.leaves(model), dict[int, list[Any]]()
    for path, pair in bounds.items():
        i, entries = _chosen(model, path)
        new, old = _as_pair(pair, path, leaves[i].shape), ends.get(i, [-np.inf, np.inf])
        if roles(model)[i].positive and not is_traced(new) and np.any(new[1] <= 0):
            raise ValueError(f"bounds[{path!r}] is {pair!r}, but that parameter is positive.")
        xp = namespace(*new, *old)
        ends[i] = [xp.where(entries, *both) for both in zip(new, old, strict=True)]
    return tuple(
        _box(ends[i], role, unit) if i in ends and unit is not None else None
        for i, (role, unit) in enumerate(zip(roles(model), units, strict=True))
    )


@np.errstate(all="ignore")
def _box(ends: list[Array], role: Role, unit: Array) -> Box:
    xp, far = namespace(*ends, unit), np.finfo(unit.dtype).max ** 0.5
    given = ends[0].astype(unit.dtype), ends[1].astype(unit.dtype)
    raw = (xp.log(xp.maximum(end, 0)) if role.positive else end for end in given)
    lower, upper = (xp.clip(end, -far, far) for end in raw)
    return Box(given, lower, upper, xp.minimum(0.1 * unit, (upper - lower) / 4))

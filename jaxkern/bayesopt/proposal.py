"""The next places in the unit cube, one after another: each takes the earlier ones as pending."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.bayesopt.acquisitions import loss_of
from jaxkern.bayesopt.candidates import explore, random_bits, sobol
from jaxkern.bayesopt.cube import Cube
from jaxkern.bayesopt.surrogate import Learnt, expecting, learn
from jaxkern.bayesopt.targets import Evaluations
from jaxkern.host import int32, namespace, repeat_for, to_host
from jaxkern.inputs import float_dtype
from jaxkern.numerics.execution.programs import driver

_SAME = 1e-5  # places that differ by less than this in every variable are one
_AHEAD = 64  # how far along Sobol's sequence to look for a new place

Ranked = tuple[Float[Array, "m d"], Float[Array, " m"]]  # places, and their losses


def _choose(cube: Cube, ranked: Ranked, U: Array, shunned: Array) -> Array:
    """The best of the places that repeat the least. Each row of U is `shunned` by some weight."""
    xp, spare = namespace(U, *ranked), cube.unvisited(U, shunned > 0)
    places = xp.vstack([ranked[0], spare])
    worst = xp.where(xp.isfinite(ranked[1]), ranked[1], -np.inf).max()
    losses = xp.append(ranked[1], worst + 1 + np.zeros(len(spare)))
    same = True
    for new, old in zip(places.T, U.T, strict=True):
        same &= abs(new[:, None] - old) < _SAME
    repeats = xp.where(xp.isfinite(losses), (same * shunned).sum(axis=1), np.inf)
    best = xp.argmin(xp.where(repeats == repeats.min(), losses, np.inf))
    return xp.where(xp.isfinite(losses[best]), places[best], np.nan)


def _fill(
    cube: Cube, U: Array, rows: range, n: int, may_repeat: Any, rank: Callable[..., Ranked]
) -> Array:
    """Choose these rows of U in turn. The first n are evaluated, and those between are pending."""
    xp, index = namespace(U), np.arange(len(U))

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, U = state
        pending = (index >= n) & (index < step)
        # Where something must be repeated, that is a finished point before a running one.
        shunned = ((index < n) & ~may_repeat) + len(U) * pending
        u = _choose(cube, rank(step, U, pending), U[: rows.stop], shunned[: rows.stop])
        return step + 1, xp.where((index == step)[:, None], u, U)

    return repeat_for(len(rows), add, (int32(rows.start), U))[1][rows.start : rows.stop]


@driver
def spread_out(key: PRNGKeyArray, U: Array, *, cube: Cube, n: int, new: range) -> Array:
    """The `new` rows of U from Sobol's sequence, without repeats."""
    places = cube.snapped(sobol(to_host(random_bits(key, d=U.shape[1])), new.stop + _AHEAD))
    ahead: Any = np.arange(_AHEAD)
    return _fill(cube, U, new, n, np.False_, lambda step, *_: (places[step + ahead], 1.0 * ahead))


def _features(cube: Cube, U: Array) -> Array:
    return cube.features(U).astype(float_dtype())


@driver
def learnt_from(U: Array, data: Evaluations, noisy: Array, *, cube: Cube, n: int) -> Learnt:
    """The models of the first n rows of U. Pending points have no say in them."""
    return learn(_features(cube, U[np.arange(len(U)) % n]), data, noisy, U.shape[1])


@driver
def guided(
    key: PRNGKeyArray,
    U: Float[Array, "size d"],
    data: Evaluations,
    noisy: Array,
    *,
    cube: Cube,
    n: int,
    new: range,
    acquisition: str,
) -> Array:
    """The `new` rows of U at minima of the acquisition, given what its first n rows measured."""
    learnt = learnt_from(U, data, noisy, rows=len(U), cube=cube, n=n)
    bits = to_host(random_bits(key, d=U.shape[1]))

    def rank(step: Array, U: Array, pending: Array) -> Ranked:
        surrogate = expecting(learnt, _features(cube, U), pending if new.stop > n + 1 else None)
        loss = loss_of(acquisition, key, step, surrogate)
        return explore(cube, loss, bits, step, U[learnt.best_row])

    return _fill(cube, U, new, n, noisy, rank)

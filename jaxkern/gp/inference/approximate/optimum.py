"""The sites of the best q, by natural gradients (Khan and Lin, 2017), and their derivatives.

Where f is wide, the bound has long curved valleys along which the mean and the variance move
together. So each step in the precisions, which costs O(nm²), is followed by a search for the best
mean, whose steps cost O(nm). What is left of the problem is then well conditioned.
"""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Float

from jaxkern.gp.inference.approximate.bound import Gaussians, each_times, times_each
from jaxkern.gp.inference.approximate.tiled import Found, Tiled
from jaxkern.numerics.optimise.anderson import Point, ascend
from jaxkern.numerics.poison import unless
from jaxkern.numerics.status import Report

_MEAN_STEPS = 40


class _Reached(NamedTuple):
    """A point's q, and the slope of each row's term in its mean."""

    found: Found
    slope: Float[Array, "t b k"]


def _best_mean(tiled: Tiled, found: Found, noise: Array, tol: Array) -> Point:
    """The search for the mean, with the variances held, in the coordinates that q whitens."""
    (values, R), eps = found.q, jnp.finfo(tol.dtype).eps

    def evaluate(w: Float[Array, "k m"], _: Point) -> Point:
        change = times_each(w, R)
        moved, (pull, fit, size), rows = values + change, *tiled.with_mean_moved(found, change)
        gradient = each_times(R, pull - moved)
        penalty, length = jnp.sum(moved**2) / 2, jnp.linalg.norm(gradient)
        return Point(
            x=w,
            gradient=gradient,
            dual=w,
            value=fit - penalty,
            blur=30 * eps * (size + penalty) + noise,
            residual=length,
            floor=jnp.minimum(100 * noise, 0.1),
            reach=jnp.minimum(1, 2 * (size + penalty + 1) / length**2),  # no step gains more
            extra=(moved, *rows),
        )

    start = Point.at(jnp.zeros_like(values), (values, *[found.mean] * 3))
    return ascend(evaluate, start, tol, _MEAN_STEPS)[0]


def _evaluate(tiled: Tiled, tol: float, precision: Array, last: Point) -> Point:
    """The point with these precisions and its best mean, which is sought from the last one's."""
    before = last.extra
    sites = jnp.stack([before.slope + precision * tiled.offsets(before.found), precision])
    found, eps = tiled.marginals(tiled.gaussians(sites)), jnp.finfo(precision.dtype).eps
    # Rounding is multiplied by the condition of q's precision, and by f's size in its own widths.
    pivots, f = jnp.diagonal(found.q.R, axis1=1, axis2=2), tiled.tiles.mean + found.mean
    noise = eps * (10 + jnp.max(pivots**-2) + jnp.sum(jnp.abs(precision) * f**2) ** 0.5)
    enough = jnp.maximum(0.01 * jnp.minimum(last.residual, 1), tol / 4)
    inner = _best_mean(tiled, found, noise, enough)
    values, mean, slope, ideal = inner.extra
    spread = Gaussians(0 * values, found.q.R).divergence()
    found = found._replace(q=Gaussians(values, found.q.R), mean=mean)
    largest = jnp.max(jnp.abs(ideal - precision) * found.variance)
    return Point(
        x=precision,
        gradient=ideal - precision,
        dual=-found.variance / 2,
        value=inner.value - spread,
        blur=inner.blur + 30 * eps * (spread + values.size) + 10 * noise,
        residual=jnp.maximum(largest, inner.residual),
        floor=jnp.minimum(1000 * noise, 0.1),
        reach=jnp.minimum(1, 1e4 / largest),
        extra=_Reached(found, slope),
    )


@eqx.filter_custom_jvp
def _following(tiled: Tiled, sites: Array, found: Found, converged: Array) -> tuple[Array, Found]:
    """The optimum, with the derivative that keeps the natural gradient at zero."""
    return sites, found


@_following.def_jvp
def _following_jvp(primals: Any, tangents: Any) -> Any:
    tiled, (sites, found), converged = primals[0], _following(*primals), primals[3]
    # The equations are solved in each row's own units.
    std, t = jax.lax.stop_gradient((jnp.sqrt(found.variance), tiled.offsets(found)))
    std = jnp.where(std > 0, std, 1)

    def plain(z: Array) -> Array:
        return jnp.stack([z[0] / std + t * z[1] / std**2, z[1] / std**2])

    def standard(change: Array) -> Array:
        return jnp.stack([(change[0] - t * change[1]) * std, change[1] * std**2])

    with jax.default_matmul_precision("highest"):
        direct = eqx.filter_jvp(lambda tiled: tiled.step(sites), (tiled,), (tangents[0],))[1]
        direct = jax.tree.map(
            lambda x, dx: jnp.zeros_like(x) if dx is None else dx, (sites, found), direct
        )
        linear = jax.linearize(lambda sites: tiled.step(sites), sites)[1]
        z = jax.lax.custom_linear_solve(
            lambda z: -standard(linear(plain(z))[0]), standard(direct[0]), _solve, _solve
        )
        change = plain(z), jax.tree.map(jnp.add, direct[1], linear(plain(z))[1])
    return (sites, found), unless(~converged, change)


def _solve(product: Any, right: Array) -> Array:
    """The solution by GMRES, or NaN unless its true residual is small."""
    size, tol = jnp.linalg.norm(right), float(jnp.finfo(right.dtype).eps) ** (2 / 3)
    right = right / jnp.where(size > 0, size, 1)
    restart = min(60, max(10, 2**22 // right.size))
    z = gmres(product, right, tol=tol, restart=restart, maxiter=10, solve_method="incremental")[0]
    return jnp.where(jnp.linalg.norm(product(z) - right) <= tol**0.5, z * size, jnp.nan)


def optimum(
    problem: tuple[Tiled, Array], *, tol: float, max_steps: int
) -> tuple[Array, Found, Report]:
    """The best sites from a start, what they give, and how the search went."""
    tiled, (a, precision) = jax.lax.stop_gradient(problem)
    shapes = jax.eval_shape(lambda: tiled.marginals(tiled.gaussians(problem[1])))
    blank = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)
    start = Point.at(precision, _Reached(blank, a - precision * tiled.offsets(blank)))
    point, report = ascend(functools.partial(_evaluate, tiled, tol), start, tol, max_steps)
    found, slope = point.extra
    sites = jnp.stack([slope + point.x * tiled.offsets(found), point.x])
    sites, found = _following(problem[0], sites, found, report.converged)
    return sites, found, report

"""Pairs a ≥ 0, b ≥ 0, a·b = 0, by Scholtes's relaxation (2001).

No point that meets such a pair has independent active constraints, so Newton's method cannot be
given them as they are. With a·b ≤ τ the problem is regular. τ is cut in stages, until it is plain
which side of each pair is zero; that side then becomes an equality, and the answer is exact.

The problem's last 2p inequalities are a and then b.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.host import int32, namespace, repeat_while, select, to_host
from jaxkern.numerics import status
from jaxkern.numerics.execution.programs import applied
from jaxkern.numerics.optimise.constrained import sqp
from jaxkern.numerics.optimise.constrained.linearisation import Sizes
from jaxkern.numerics.optimise.constrained.problem import Point, Problem
from jaxkern.numerics.status import Report

CUT = 0.03
LOOSE = 1e-3


class _Relaxed(eqx.Module):
    """The problem's values, with τ − weights·a·b as further inequalities."""

    problem: Problem
    weights: Float[Array, " p"]
    tau: Float[Array, ""]

    def __call__(self, x: Array) -> Array:
        values = self.problem.values(x)
        c = self.problem.split(values)[0]
        a, b = _sides(c, len(self.weights))
        return jnp.concatenate([c, self.tau - self.weights * a * b, values[len(c) :]])


class _Reordered(eqx.Module):
    """The problem's values in another order."""

    values: Callable[[Array], Array]
    order: Array

    def __call__(self, x: Array) -> Array:
        return self.values(x)[self.order]


def _sides(c: Float[Array, " m"], p: int) -> Float[Array, "2 p"]:
    return c[len(c) - 2 * p :].reshape(2, p)


def order_of(first_is_zero: Bool[Array, " p"], m: int, e: int) -> Array:
    """The rows of the equalities, each pair's zero side, the inequalities, and the other sides."""
    xp, p = namespace(first_is_zero), len(first_is_zero)
    a, b = _sides(np.arange(m, dtype=np.int32), p)
    zero, other = xp.where(first_is_zero, a, b), xp.where(first_is_zero, b, a)
    rest = np.arange(m - 2 * p, dtype=np.int32)
    return xp.concatenate([rest[:e], zero, rest[e:], other])


def on_branch(problem: Problem, order: Array, p: int) -> Problem:
    """The ordinary problem whose rows are in this order."""
    if problem.penalty is not None:
        order = namespace(order).append(order, np.int32(len(order)))
    k, e = problem.sizes
    values = _Reordered(problem.values, order)
    return Problem(values, problem.penalty, Sizes(k, e + p), problem.affine)


def misses(c: Float[Array, " m"], e: int, p: int) -> Float[Array, " m-p"]:
    """By how much each equality, inequality and pair fails to hold, given the rows of a branch."""
    xp, end = namespace(c), len(c) - p
    pairs = xp.minimum(c[e : e + p], c[end:])
    return abs(xp.concatenate([c[:e], xp.minimum(c[e + p : end], 0), pairs]))


class _Stage(NamedTuple):
    point: Point
    report: Report
    weights: Array
    tau: Array
    gap: Array  # how far the pairs are from holding, relative to the first stage
    first: Array


def _relax(
    problem: Problem, p: int, start: Array, tol: Any, max_steps: Any, watch: Any
) -> tuple[Array, Point, Report]:
    """`order_of` the likeliest branch, and the end of the relaxation."""
    xp, number, (k, e) = namespace(start), start.dtype.type, problem.sizes
    c = problem.split(to_host(applied(problem.values, start)))[0]
    m, eps = len(c), np.finfo(start.dtype).eps

    def distances(point: Point) -> Float[Array, "2 p"]:
        return _sides((point.c / point.rows)[:m], p)

    def tighten(last: _Stage) -> _Stage:
        relaxed = Problem(_Relaxed(problem, last.weights, last.tau), problem.penalty, problem.sizes)
        point, report = sqp.solve(
            relaxed,
            last.point.x,
            xp.maximum(tol, LOOSE),
            max_steps,
            taken=last.report.steps,
            watch=watch,
        )
        weights = 1 / _sides(point.rows[:m], p).prod(axis=0)
        product = xp.maximum(distances(point), 0).prod(axis=0).max()
        first = select(last.first < 0, product, last.first)
        print(
            "stage",
            report.steps,
            report.status,
            report.residual,
            product,
            (distances(point)[0] < distances(point)[1]).sum(),
            point.x[:k] @ point.x[:k],
        )
        return _Stage(point, report, weights, CUT * product, product / first, first)

    def unfinished(stage: _Stage) -> Array:
        hopeless = (stage.report.status == status.INFEASIBLE) | (
            stage.report.status == status.NON_FINITE
        )
        return (stage.gap > eps**0.5) & (stage.report.steps < max_steps) & ~hopeless

    blank = sqp.blank_point(problem, start, xp.append(c, xp.zeros(p, c.dtype)))
    report = Report(number(np.inf), int32(0), int32(status.RUNNING))
    first: Any = blank, report, np.zeros(p, c.dtype), number(1), number(1), number(-1)
    point, report, *_ = repeat_while(unfinished, tighten, _Stage(*first))
    a, b = distances(point)
    return order_of(a <= b, m, e), point, report


def solve(
    problem: Problem, p: int, start: Array, tol: Any, max_steps: Any, watch: Any = None
) -> tuple[Array, Point, Report]:
    """The order of a branch's rows, and that branch's solution or else the least violated point."""
    order, near, before = _relax(problem, p, start, tol, max_steps - 1, watch)
    branch = on_branch(problem, order, p)
    point, report = sqp.solve(branch, near.x, tol, max_steps, taken=before.steps, watch=watch)
    near = near._replace(
        **{key: getattr(near, key)[order] for key in ("multipliers", "c", "active", "rows")}
    )
    miss, last_miss = (misses(each.c, problem.sizes.equalities, p).max() for each in (point, near))
    keep = ~report.converged & ~(miss <= last_miss)
    outcome = select(report.converged | before.converged, report.status, before.status)
    return order, select(keep, near, point), Report(report.residual, report.steps, outcome)

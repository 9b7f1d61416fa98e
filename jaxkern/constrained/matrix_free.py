"""Steps from products with the Jacobian, which is never formed."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.constrained import equalities
from jaxkern.constrained.problem import (
    Constraints,
    Local,
    Method,
    Plan,
    Point,
    Problem,
    Scaling,
    Sums,
    loss_goal,
    norm_goal,
    penalised_part,
    units,
)
from jaxkern.constrained.qp import length
from jaxkern.core.arrays import namespace, to_device
from jaxkern.core.errors import unless
from jaxkern.core.precision import default_tolerance
from jaxkern.linalg.krylov import Conjugate, Iterate
from jaxkern.runtime.loops import repeat_for
from jaxkern.runtime.programs import for_loop, program

# A preconditioner for CCᵀ + δ, from products of C with random vectors.
#
# CCᵀ is the covariance of those products. The rows come in arrays, such as one equation at each
# time in each country, and that covariance is nearly diagonal in a basis for each axis (the
# eigenvalue-corrected Kronecker factors of George et al., 2018). The bases resolve the smoothness
# along time, which is what makes C ill-conditioned; conjugate gradients deal with the coupling
# between arrays.


Shapes = tuple[tuple[int, ...], ...]


@functools.lru_cache(maxsize=32)
def _tables(shapes: Shapes) -> list[Int[np.ndarray, "points columns"]]:
    """The rows' numbers, with the arrays that share an axis side by side along it."""
    rows_along = Counter[int]()
    for shape in shapes:
        rows_along.update(dict.fromkeys(set(shape) - {1}, math.prod(shape)))
    tables, start = dict[int, list[np.ndarray]](), 0
    for shape in filter(math.prod, shapes):
        numbers = start + np.arange(math.prod(shape)).reshape(shape or 1)
        axis = np.argmax([rows_along[side] for side in numbers.shape])
        table = np.moveaxis(numbers, axis, 0).reshape(numbers.shape[axis], -1)
        tables.setdefault(len(table), []).append(table)
        start += numbers.size
    return list(map(np.hstack, tables.values()))


def samples_needed(shapes: Shapes) -> int:
    """Enough products for each variance, and for twice as many vectors along an axis as it is long.

    An error in the smallest variances costs steps of conjugate gradients, which outweigh the
    products up to about 200 of them.
    """
    return 180 + max(2 * max(table.shape) // min(table.shape) for table in _tables(shapes))


def _basis(Y: Float[Array, "side p"]) -> Float[Array, "side r"]:
    xp = namespace(Y)
    Y = xp.where(xp.isfinite(Y), Y, 0)
    return xp.linalg.eigh(Y @ Y.T)[1] if len(Y) <= Y.shape[1] else xp.linalg.qr(Y)[0]


class _Block(NamedTuple):
    ratios: Float[Array, "points columns"]
    U: Float[Array, "points r"]
    V: Float[Array, "columns s"]
    variances: Float[Array, "r s"]

    @classmethod
    def of(cls, Y: Float[Array, "p points columns"], rows: Array, shift: Array) -> "_Block":
        # The columns are most alike in the equations' own units, each up to one factor.
        xp = namespace(Y, rows)
        ratios = rows / xp.exp(xp.log(rows).mean(axis=0))
        Y = Y * ratios
        U = _basis(Y.swapaxes(0, 1).reshape(Y.shape[1], -1))
        Y = U.T @ Y
        # The rough components, which are small, have as much say as the smooth ones.
        even = Y / ((Y**2).mean(axis=(0, 2))[:, None] + shift) ** 0.5
        V = _basis(even.reshape(-1, Y.shape[2]).T)
        shifts = shift * ((U**2).T @ ratios**2 @ V**2)
        return cls(ratios, U, V, ((Y @ V) ** 2).mean(axis=0) + shifts)

    def solve(self, R: Float[Array, "points columns"]) -> Float[Array, "points columns"]:
        """Outside a basis that is too short for its axis, the least variance stands in."""
        ratios, U, V, variances = self
        R, rest = ratios * R, 0 if variances.size == R.size else 1 / variances.min()
        return ratios * (U @ (U.T @ R @ V * (1 / variances - rest)) @ V.T + rest * R)


class Whitening(eqx.Module):
    """The estimate of CCᵀ + δ, in a block for each table of rows."""

    blocks: list[_Block]
    shapes: Shapes = eqx.field(static=True)

    def __init__(self, samples: Float[Array, "p m"], rows: Array, shift: Array, shapes: Shapes):
        """From C times p standard normal vectors, the scales of its rows, and δ."""
        self.blocks = [
            _Block.of(samples[:, table], rows[table], shift) for table in _tables(shapes)
        ]
        self.shapes = shapes

    def solve(self, v: Float[Array, " m"]) -> Float[Array, " m"]:
        """About (CCᵀ + δ)⁻¹v."""
        tables = _tables(self.shapes)
        parts = [
            block.solve(v[table]).ravel() for block, table in zip(self.blocks, tables, strict=True)
        ]
        return namespace(v).concatenate(parts)[np.argsort(np.concatenate(tables, axis=None))]


# The steps. Random products give the Jacobian's scales.


_BATCH = 32  # products at a time
_FREE_REACH = 10  # so that the free unknowns stand out among the random products
_STEP_TOL = 1e-4  # of the projections in a Newton step


@program(mend="Use fewer centres or constraints.")
def _pushed(values: Constraints, x: Array, V: Float[Array, "b n"]) -> tuple[Array, Array]:
    return jax.vmap(lambda v: jax.jvp(values, (x,), (v,)), out_axes=(None, 0))(V)


@program(mend="Use fewer centres or constraints.")
def _pulled(values: Constraints, x: Array, W: Float[Array, "b m"]) -> Float[Array, "b n"]:
    return jax.vmap(jax.vjp(values, x)[1])(W)[0]


class _System(NamedTuple):
    """C = J·columns/rows at x, and how to solve with CCᵀ + softness."""

    x: Array
    rows: Array
    columns: Array
    whitening: Whitening
    softness: Array
    tol: Array


@program
def _project(problem: Problem, system: _System, v: Array, bottom: Array, *, limit: int) -> Any:
    """Conjugate gradients on (CCᵀ + δ)ν = bottom − Cx − √δ·s, which carry the point along.

    ν is far larger than Cᵀν, whose digits would cancel if it were formed at the end (Craig).
    """
    x, n, root = system.x, len(system.x), system.softness**0.5

    def scaled(d: Array) -> Array:
        return problem.split(problem.values(x + system.columns * d))[0] / system.rows

    _, push = jax.linearize(scaled, 0 * x)
    pull = jax.linear_transpose(push, x)

    def multiply(direction: tuple[Array, Array]) -> tuple[Array, Array]:
        move, _ = direction
        return push(move[:n]) + root * move[n:], move @ move

    def precondition(solution: Any, residual: Array) -> tuple[Iterate, Any]:
        z = system.whitening.solve(residual)
        return Iterate(solution, residual, residual @ z), (jnp.append(pull(z)[0], root * z), z)

    def enough(now: Iterate, first_energy: Array) -> Array:
        return now.energy <= system.tol**2 * first_energy

    search = Conjugate.from_guess((v, 0 * bottom), bottom)
    return search.run(multiply, precondition, enough, limit).now.solution


def _rms(samples: Float[Array, "p m"]) -> Float[Array, " m"]:
    return (samples**2).mean(axis=0) ** 0.5


@dataclasses.dataclass(frozen=True)
class MatrixFree(Method):
    """The `Method` of products, for equalities that come in arrays of these `shapes`.

    Attributes:
        rank: The most products to spend on a preconditioner.
        seed: Fixes them.
        tol: The relative residual of a projection, or None for the default.
        max_steps: The limit on the steps of one projection.
    """

    shapes: Shapes
    rank: int
    seed: int
    tol: float | None
    max_steps: int

    def _normals(self, like: Array, stream: int) -> Any:
        shape = _BATCH, len(like)
        if namespace(like, stream) is np:
            return np.random.default_rng([self.seed, stream]).standard_normal(shape, like.dtype)
        return jax.random.normal(
            jax.random.fold_in(jax.random.key(self.seed), stream), shape, like.dtype
        )

    def _whitening(
        self, problem: Problem, push: Any, x: Array, rows: Array, columns: Array, shift: Array
    ) -> Whitening:
        def batch(stream: Any) -> Array:
            return problem.split(push(x, columns * self._normals(x, stream))[1])[0] / rows

        xp, count = namespace(x), -(-min(samples_needed(self.shapes), self.rank) // _BATCH)
        streams = 2 + np.arange(count)
        samples: Any = (
            np.stack(list(map(batch, streams))) if xp is np else jax.lax.map(batch, streams)
        )
        return Whitening(samples.reshape(-1, len(rows)), rows, shift, self.shapes)

    def _local(self, problem: Problem, programs: tuple, x: Array, multipliers: Array) -> Local:
        (push, pull, bent, project), xp, k = programs, namespace(x), problem.sizes.penalised
        V, weights = self._normals(x, 0), problem.weights(multipliers)
        Z, bend = V[2:] * penalised_part(xp.ones_like(x), k), functools.partial(bent, x, weights)
        values, Y = push(x, xp.vstack([x, Z[0] + Z[1], Z]))
        (c, loss), Y = problem.split(values), problem.split(Y)[0]
        along, rounding, norms = Y[0], abs(Y[1] - Y[2] - Y[3]), _rms(Y[2:])
        norms = xp.where(norms > 10 * rounding, norms, 0)

        W = xp.vstack([multipliers, 0 * c, xp.where(norms > 0, self._normals(c, 1)[2:] / norms, 0)])
        if problem.penalty is not None:
            W = xp.hstack([W, (np.arange(_BATCH) == 1).astype(c.dtype)[:, None]])
        pulls = pull(x, W)
        slope, reach = pulls[1], _rms(pulls[2:, k:])
        curvature = 0 * x
        if problem.penalty is not None:
            free_probe = V[0] - penalised_part(V[0], k)
            curvature = abs(xp.append(bend(Z[0])[:k], bend(free_probe)[k:] / V[0, k:]))
        free = xp.where(reach > 0, _FREE_REACH / reach, 0)
        distances = xp.where(norms > 0, (c - along) / norms, 0)
        unit, columns = units(problem, x, free, curvature[None], slope, distances)

        # Eight products give the size of the free unknowns' terms, and the others their reach.
        sizes = xp.where(np.arange(_BATCH)[:, None] < 8, x, columns)
        F = V * (np.arange(len(x)) >= k) * sizes
        Y = problem.split(push(x, F)[1])[0]
        scales = Scaling.of((norms**2 + _rms(Y[8:]) ** 2) ** 0.5, columns, rounding, norms)
        goal = norm_goal(x, k)
        if problem.penalty is not None:
            roundoff = 100 * np.finfo(x.dtype).eps * (abs(bend(x)) + curvature * abs(x))
            goal = loss_goal(x, problem, unit, columns, loss, slope, roundoff)

        def plan(rows: Array, softness: Array, damping: Array, _: Array) -> Plan:
            softness = xp.maximum(softness, 10 * np.finfo(x.dtype).eps)
            whitening = self._whitening(problem, push, x, rows, columns, softness)
            tol = x.dtype.type(self.tol or _STEP_TOL)
            system = to_device(_System(x, rows, columns, whitening, softness, tol))
            hessian = equalities.hessian_of(bend, goal, columns, k, damping)
            projected = functools.partial(project, system)
            return equalities.projected_plan(projected, hessian, local, multipliers, rows, softness)

        local = Local(c, scales, Sums(along, _rms(Y[:8]), pulls[0]), goal)
        return local._replace(plan=plan)

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        programs = [for_loop(each, problem.values) for each in (_pushed, _pulled, equalities.bent)]
        project = for_loop(_project, problem, limit=self.max_steps)
        return functools.partial(self._local, problem, (*programs, project))

    def inverse(self, problem: Problem, point: Point) -> Callable[[Any, Array], Array]:
        """`solve(multiply, right)` for the scaled conditions; NaN if its residual stays large."""
        x, rows, columns, n = point.x, point.rows, point.columns, len(point.x)
        eps, accuracy = jnp.finfo(x.dtype).eps, default_tolerance(x.dtype)
        push = functools.partial(_pushed, problem.values)
        softness = jnp.maximum(point.nugget, 10 * eps)
        whitening = self._whitening(problem, push, x, rows, columns, softness)
        tol = jnp.asarray(self.tol or accuracy, x.dtype)
        system = _System(x, rows, columns, whitening, softness, tol)
        weights = problem.weights(point.multipliers)
        bend = functools.partial(equalities.bent, problem.values, x, weights)
        goal = norm_goal(x, 0)._replace(unit=point.unit, ridge=problem.ridge / point.unit)
        hessian = equalities.hessian_of(bend, goal, columns, problem.sizes.penalised, 0)
        project = functools.partial(_project, problem, system, limit=self.max_steps)

        def solve(multiply: Callable[[Array], Array], right: Array) -> Array:
            def refine(last: tuple[Array, Array]) -> tuple[Array, Array]:
                v, miss = last
                top = miss.at[n:].set(0)
                dx, change = equalities.solve(
                    project, hessian, top, miss[n:], tol**0.5, self.max_steps
                )
                v += jnp.append(dx, -change)
                return v, right - multiply(v)

            v, miss = repeat_for(3, refine, (jnp.zeros_like(right), right))
            return unless(~(length(miss) <= tol**0.5 * length(right) + 100 * eps * length(v)), v)

        return solve

"""Constraints to first order, in units of their own, and the test of optimality.

The problem is to minimise ½‖x[:k]‖² subject to c(x), whose first rows are equalities and whose
others are inequalities. The first k unknowns are penalised; the others are free.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.numerics.optimise.constrained.qp import violation

Constraints = Callable[[Array], Array]


class Sizes(NamedTuple):
    """The numbers of penalised unknowns and of equalities."""

    penalised: int
    equalities: int


class Linearisation(NamedTuple):
    """A Jacobian with the scales that make `J * columns / rows[:, None]` about unit size.

    Attributes:
        rounding: The size of the rounding error in each row of `J`; not finite if the row is not.
    """

    J: Float[Array, "m n"]
    rows: Float[Array, " m"]
    columns: Float[Array, " n"]
    rounding: Float[Array, " m"]


def length(v: Float[Array, " n"]) -> Float[Array, ""]:
    """‖v‖₂ by an inner product, which compiles to less than a reduction does."""
    return jnp.sqrt(v @ v)


def default_tolerance(dtype: jnp.dtype) -> float:
    """A relative accuracy that ill-conditioned Gram matrices still allow."""
    return 1e-6 if dtype == jnp.float64 else 1e-3


def is_affine(function: Callable[[Array], Array], x: Float[Array, " n"]) -> bool:
    """Whether the trace of `function` proves that its derivative does not depend on the point."""
    depends = []

    @jax.custom_batching.custom_vmap
    def watch(tangent: Array) -> Array:
        return tangent

    @watch.def_vmap
    def _(axis_size: int, batched: list[bool], tangent: Array) -> tuple[Array, bool]:
        depends.append(batched[0])
        return tangent, batched[0]

    def derivatives(points: Array, direction: Array) -> Array:
        return jax.vmap(lambda point: watch(jax.jvp(function, (point,), (direction,))[1]))(points)

    jax.eval_shape(derivatives, jax.ShapeDtypeStruct((2, *x.shape), x.dtype), x)
    return not any(depends)


def directions(x: Float[Array, " n"], sizes: Sizes) -> Float[Array, "n+3 n"]:
    """The unit vectors, and three generic ones whose derivatives reveal the rounding error."""
    probes = np.zeros((3, len(x)))
    k = sizes.penalised
    probes[:, :k] = np.random.default_rng(0).standard_normal((3, k))
    return jnp.concatenate([jnp.eye(len(x), dtype=x.dtype), jnp.asarray(probes, x.dtype)])


def linearise(
    derivatives: Float[Array, "n+3 m"],
    x: Float[Array, " n"],
    sizes: Sizes,
    curvature: Float[Array, "n+3 n"] | None = None,
) -> Linearisation:
    """Scale the derivatives of the constraints along `directions(x, sizes)`.

    A row is scaled to unit norm, so that its value is a distance, whatever its units. A row that
    cancels to rounding error, as f(a) − f(b) does when b is next to a, must not be blown up into
    a constraint of its own: it is set to zero. `curvature` is the Hessian of λᵀc, if any.
    """
    n, k = len(x), sizes.penalised
    J = derivatives[:n].T
    rounding = jnp.max(jnp.abs(derivatives[n:] - directions(x, sizes)[n:] @ derivatives[:n]), 0)
    penalised = jnp.sqrt(J**2 @ (np.arange(n) < k).astype(x.dtype))
    genuine = penalised > 10 * rounding
    J = jnp.where(genuine[:, None] | (jnp.arange(n) >= k), J, 0)

    columns = jnp.ones(k, x.dtype)
    if k < n:
        free = _free_scales(jnp.abs(J[:, k:]), jnp.where(genuine, penalised, 0), x[k:])
        if curvature is not None:
            # An unknown in one active row has no slope at the solution, so its curvature sets the
            # scale.
            bend = jnp.abs(jnp.diagonal(curvature[k:n, k:]))
            free = jnp.where(jnp.isfinite(bend), jnp.minimum(free, 10 * jax.lax.rsqrt(bend)), free)
        columns = jnp.concatenate([columns, free])
    rows = jnp.maximum(jnp.sqrt(J**2 @ columns**2), rounding / default_tolerance(x.dtype))
    overall = length(rows)
    rows = jnp.where(rows > 0, rows, jnp.where(overall > 0, overall, 1))
    return Linearisation(J, rows, columns, rounding)


def _free_scales(
    J: Float[Array, "m q"], norms: Float[Array, " m"], values: Float[Array, " q"]
) -> Float[Array, " q"]:
    """The change in each free unknown that moves its rows as far as a unit of norm does."""

    def spread(_: int, scales: Array) -> Array:
        # An unknown that meets no function takes its scale from those that have one already.
        reach = jnp.where(norms > 0, norms, jnp.sqrt(J**2 @ scales**2))[:, None]
        meets = (J > 0) & (reach > 0)
        ratios = jnp.sort(jnp.where(meets, reach / J, jnp.inf), axis=0)
        quartile = jnp.take_along_axis(ratios, jnp.sum(meets, 0, keepdims=True) // 4, axis=0)[0]
        return jnp.where((scales == 0) & jnp.isfinite(quartile), quartile, scales)

    scales = jax.lax.fori_loop(0, min(len(values), 3), spread, jnp.zeros_like(values))
    return jnp.where(scales > 0, scales, jnp.where(values == 0, 1, jnp.abs(values)))


class Optimality(NamedTuple):
    """Relative violations of the Karush-Kuhn-Tucker conditions.

    Attributes:
        infeasibility: The largest violation of a constraint.
        residual: The largest violation of any condition.
        norm: ‖x[:k]‖.
    """

    infeasibility: Float[Array, ""]
    residual: Float[Array, ""]
    norm: Float[Array, ""]


def optimality(
    x: Float[Array, " n"],
    c: Float[Array, " m"],
    multipliers: Float[Array, " m"],
    linearisation: Linearisation,
    sizes: Sizes,
) -> Optimality:
    """Judge a point by the true values `c` of its constraints."""
    J, rows, columns, rounding = linearisation
    k, e = sizes
    eps, accuracy = float(jnp.finfo(x.dtype).eps), default_tolerance(x.dtype)
    norm = length(x[:k])
    # How far the linearised constraints lie from the origin.
    data = jnp.max(jnp.abs(violation(c - J @ x, e)) / rows)
    # A function that is lost in its intercept's rounding is judged to that, even by the rows that
    # the intercept cancels from, such as differences of f.
    lost = eps**0.75 * jnp.sum(jnp.abs(x / columns)[k:])
    least = (10 * eps + jnp.where(norm <= lost, lost, 0)) / accuracy
    # A huge norm must not excuse a miss, so a row is held to the smaller of the two scales,
    # but no closer than rounding allows.
    floor = least + (1000 * eps / accuracy) * jnp.abs(J[:, k:]) @ jnp.abs(x[k:]) / rows
    # The value of a row that cancels is rounding error too, and that grows with the norm.
    floor += jnp.all(J[:, :k] == 0, axis=1) * norm * rounding / (accuracy * rows)
    scale = jnp.minimum(norm, data) + floor
    infeasibility = jnp.max(jnp.abs(violation(c, e)) / (rows * scale))

    force = norm + accuracy * data + least
    blur = (length(multipliers * (rounding + 10 * eps * rows))) / accuracy
    gradient = x.at[k:].set(0) - columns * (multipliers @ J)
    stationarity = jnp.max(jnp.abs(gradient)) / (force + blur)
    slack = jnp.minimum(jnp.maximum(c / rows, 0)[e:] / force, 1)
    gap = (multipliers * rows)[e:] @ slack / (force + blur)
    return Optimality(
        infeasibility, jnp.maximum(jnp.maximum(infeasibility, stationarity), gap), norm
    )

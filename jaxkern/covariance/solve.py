"""The matrix-free solve of (K + diag(noise)) A = B, with its preconditioner."""

import functools
import itertools
import numbers
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import is_traced
from jaxkern.core.inputs import as_count
from jaxkern.core.parameters import Module
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import Covariance, multiply
from jaxkern.covariance.nystrom import block_size, rounding_error, spread_rows, whitener
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import (
    add_diagonal,
    cholesky,
    cross_product,
    inverse_root,
    mirror,
    times_upper,
)
from jaxkern.linalg.krylov import Run, conjugate_gradients, within
from jaxkern.observe.kernels import on_arrays
from jaxkern.runtime import status
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import as_mesh, from_tiles, stream, take, to_tiles


class Preconditioner(NamedTuple):
    """P = Q + D, where D is the noise plus a share of the diagonal of K − Q. With V = D^-½ L,

    P⁻¹ = D^-½ (I − V (I + VᵀV)⁻¹ Vᵀ) D^-½ = D^-½ G Gᵀ D^-½,

    where G = I − V M Vᵀ, M = R⁻ᵀ(R + I)⁻¹ and RRᵀ = I + VᵀV. The second form stays positive
    where the first is lost in rounding, as with little noise in float32.

    The landmarks do not depend on the kernel, so P, and any estimate that uses it, is smooth in
    the hyperparameters.
    """

    landmarks: Array
    whitener: Float[Array, "r r"]
    diagonal: Float[Array, " n"]  # D
    factor: Float[Array, "t b r"]  # V, in tiles that are split between the devices
    root: Float[Array, "r r"]  # R⁻ᵀ
    shifted_root: Float[Array, "r r"]  # (R + I)⁻ᵀ
    floor: Float[Array, ""]  # the rounding error of C's eigenvalues, and the least entry of D

    def solve(self, B: Float[Array, "n k"], mesh: Mesh | None) -> Float[Array, "n k"]:
        """P⁻¹B."""
        scale, V = jax.lax.rsqrt(self.diagonal)[:, None], self.factor.reshape(-1, len(self.root))
        rows = to_tiles(scale * B, block_size(), mesh).reshape(len(V), -1)
        # M is applied in its two factors, because their product rounds away the small entries.
        for left, right in itertools.permutations((self.root, self.shifted_root)):
            rows -= matmul(V, matmul(right, matmul(matmul(rows.T, V), left).T))
        return scale * from_tiles(rows.reshape(*self.factor.shape[:2], -1), len(B), mesh)

    def log_determinant(self) -> Float[Array, ""]:
        """log det P."""
        return jnp.sum(jnp.log(self.diagonal)) - 2 * jnp.sum(jnp.log(jnp.diagonal(self.root)))

    def probes(self, key: PRNGKeyArray, count: int, mesh: Mesh | None) -> Float[Array, "n count"]:
        """Vectors with covariance P, made of random signs, which vary less than normal ones."""
        n, dtype = len(self.diagonal), self.diagonal.dtype
        signs = jax.random.rademacher(key, (n + len(self.root), count), dtype)
        low_rank = from_tiles(matmul(self.factor, signs[n:]), n, mesh)
        return jnp.sqrt(self.diagonal)[:, None] * (signs[:n] + low_rank)


def preconditioner(
    C: Covariance, rank: int, seed: int, mesh: Mesh | None, share: float
) -> Preconditioner:
    """The preconditioner of C on `rank` of its rows, in O(n·rank²) time. It has no derivative."""
    kernel, F, noise = jax.lax.stop_gradient(C)
    landmarks = spread_rows(len(noise), rank, seed)
    G, variance = take(F, landmarks), kernel._diagonal(F)
    U = whitener(kernel, G)
    floor = rounding_error(variance)

    def block(shared: Any, tile: Any) -> tuple[Array, tuple[Array, Array]]:
        (kernel, G, U, floor), ((F, variance, noise), real) = shared, tile
        L = times_upper(kernel._block(F, G), U)
        rest = jnp.maximum(variance - jnp.sum(L**2, axis=1), 0)
        D = jnp.maximum(share * rest + noise, floor)
        V = L * (real * jax.lax.rsqrt(D))[:, None]
        return cross_product(V, V), (D, V)

    rows = to_tiles((F, variance, noise), block_size(), mesh, "edge")
    real = to_tiles(jnp.ones_like(noise), block_size(), mesh)
    inner, (D, V) = stream(block, (kernel, G, U, floor), (rows, real), mesh)
    R = cholesky(add_diagonal(mirror(inner), 1))
    roots = inverse_root(R), inverse_root(add_diagonal(R, 1))
    D = from_tiles(D, len(noise), mesh)
    return Preconditioner(jnp.asarray(landmarks), U, D, V, *roots, floor)


# The solve, its settings and its derivative.


T = TypeVar("T")

_RANK = 1000
_ENTRIES = 2**26  # of a preconditioner, up to which a solve takes a higher rank

MEND = "Raise rank or max_steps, add noise or ridge, loosen the tolerance, or work in float64."


def as_share(value: Any, name: str) -> float:
    """A relative tolerance, which is part of a solver's structure."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} is {value!r}, but must be a static number between 0 and 1.")
    return float(value)


def count_field(default: int, name: str, minimum: int = 1, **options: Any) -> Any:
    """A keyword-only static integer."""
    converter = functools.partial(as_count, name=name, minimum=minimum)
    return eqx.field(static=True, default=default, kw_only=True, converter=converter, **options)


def tol_field(**options: Any) -> Any:
    """A keyword-only static tolerance, which is None for the precision's own."""

    def converter(tol: Any) -> float | None:
        return None if tol is None else as_share(tol, "tol")

    return eqx.field(static=True, default=None, kw_only=True, converter=converter, **options)


def _as_rank(rank: Any) -> int | None:
    return None if rank is None else as_count(rank, "rank")


class Solver(Module):
    """The settings of preconditioned conjugate gradients, which `Iterative` documents."""

    seed: int = count_field(0, "seed", 0)
    tol: float | None = tol_field()
    max_steps: int = count_field(1000, "max_steps")
    throw: bool = eqx.field(static=True, default=True, kw_only=True, converter=bool)
    rank: int | None = eqx.field(static=True, default=None, kw_only=True, converter=_as_rank)
    mesh: Mesh | None = eqx.field(static=True, default=None, kw_only=True, converter=as_mesh)

    def _solve(
        self, kernel: Kernel, X: Array, noise: Array, B: Float[Array, "n k"]
    ) -> tuple[Float[Array, "n k"], Report]:
        """(K + diag(noise))⁻¹B, for checked inputs, a cast kernel and a scalar or vector of noise.

        It is differentiable in all four, by further solves; one of those that fails gives NaN.
        Call it in a jitted core, and pass the report to `_checked` outside.
        """
        kernel, X = on_arrays(kernel, X)
        C = Covariance(kernel, kernel._features(X), jnp.broadcast_to(noise, len(X)))
        return self._solve_with(C, self._preconditioner(C), B)

    def _checked(self, result: T, report: Report) -> T:
        """`result`, unless the solve failed and `throw` is set."""
        if not self._raises(report):
            return result
        message = f"Conjugate gradients did not converge. {MEND}"
        return report.unless_failed(
            result, message, "After {steps} steps the relative residual is {residual:.3g}."
        )

    def _raises(self, *results: Any) -> bool:
        """Whether to. Under `jit`, an error on one device of a mesh would hang the others."""
        return self.throw and (self.mesh is None or not is_traced(results))

    @property
    def _rank(self) -> int:
        return self.rank or _RANK

    def _preconditioner(self, C: Covariance) -> Preconditioner:
        """That of a solve. With P hardly above C, few eigenvalues of P⁻¹C lie below one.

        At a rank of n/12 it costs about as much as ten products with C.
        """
        n = len(C.noise)
        rank = self.rank or max(_RANK, min(n // 12, _ENTRIES // n))
        return preconditioner(C, rank, self.seed, self.mesh, share=0.01)

    def _tolerance(self, dtype: Any) -> float:
        return self.tol or (1e-5 if dtype == jnp.float64 else 1e-3)

    def _solve_with(self, C: Covariance, P: Preconditioner, B: Array) -> tuple[Array, Report]:
        run, report = self._run(C, P, B, self._tolerance(B.dtype))
        return as_solution((C, B), run.solution, P, solver=self), report

    def _iterate(self, C: Covariance, P: Preconditioner, B: Array, enough: Any) -> Run:
        product = functools.partial(multiply, C, mesh=self.mesh)
        inverse = functools.partial(P.solve, mesh=self.mesh)
        return conjugate_gradients(jax.jit(product), jax.jit(inverse), B, enough, self.max_steps)

    def _run(self, C: Covariance, P: Preconditioner, B: Array, tol: float) -> tuple[Run, Report]:
        """The solve without a derivative, judged by its true residual."""
        C, B = jax.lax.stop_gradient((C, B))
        # Columns of unit size keep their squares in range, whatever the units.
        size = jnp.max(jnp.abs(B), axis=0)
        B = B / jnp.where(size == 0, 1, size)
        run = self._iterate(C, P, B, within(tol, B))
        lengths = jnp.where(size == 0, 1, jnp.linalg.norm(B, axis=0))
        errors = jnp.linalg.norm(run.residual, axis=0) / lengths
        met = jnp.all(run.finished & (errors <= tol))
        outcome = status.first((met, status.CONVERGED), otherwise=status.OUT_OF_STEPS)
        report = Report(jnp.max(errors), run.steps, outcome)
        # A failed preconditioner, or a NaN in the problem, must not pass for a solution of zero.
        size = jnp.where(jnp.isnan(errors + run.log_form), jnp.nan, size)
        scaled = run.solution * size, run.residual * size
        return Run(*scaled, run.finished, run.steps, run.log_form * size**2), report


@eqx.filter_custom_jvp
def as_solution(
    problem: tuple[Covariance, Array], A: Array, P: Preconditioner, *, solver: Solver
) -> Array:
    """A, with the derivatives of C⁻¹B for `problem` = (C, B)."""
    return A


@as_solution.def_jvp
def _as_solution_jvp(primals: Any, tangents: Any, *, solver: Solver) -> tuple[Array, Array]:
    (C, B), _, P = primals
    A = as_solution(*primals, solver=solver)

    def residual(problem: tuple[Covariance, Array]) -> Array:
        return problem[1] - multiply(problem[0], A, solver.mesh)

    def solve(_: Any, right: Array) -> Array:
        run, report = solver._run(C, P, right, solver._tolerance(B.dtype))
        return jnp.where(report.converged, run.solution, jnp.nan)

    # dA = C⁻¹(dB − dC·A).
    right = eqx.filter_jvp(residual, ((C, B),), (tangents[0],))[1]
    right = jnp.zeros_like(B) if right is None else right
    product = functools.partial(multiply, C, mesh=solver.mesh)
    return A, jax.lax.custom_linear_solve(product, right, solve, symmetric=True)

"""The matrix-free solve of (K + diag(noise)) A = B, its settings and its derivative."""

import functools
import numbers
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.covariance.operator import Covariance, multiply
from jaxkern.covariance.preconditioner import Preconditioner, preconditioner
from jaxkern.errors import is_traced
from jaxkern.inputs import as_count
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.encoded.observed import on_arrays
from jaxkern.numerics import status
from jaxkern.numerics.execution.sharding import as_mesh
from jaxkern.numerics.linalg.cg import Run, conjugate_gradients, within
from jaxkern.numerics.status import Report
from jaxkern.parameters import Module

T = TypeVar("T")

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


class Solver(Module):
    """The settings of preconditioned conjugate gradients, which `Iterative` documents."""

    seed: int = count_field(0, "seed", 0)
    tol: float | None = tol_field()
    max_steps: int = count_field(1000, "max_steps")
    throw: bool = eqx.field(static=True, default=True, kw_only=True, converter=bool)
    rank: int = count_field(1000, "rank")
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

    def _preconditioner(self, C: Covariance) -> Preconditioner:
        return preconditioner(C, self.rank, self.seed, self.mesh)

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

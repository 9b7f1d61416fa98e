"""The log marginal likelihood by stochastic Lanczos quadrature, with a gradient from the solves."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.covariance.operator import Covariance, contract
from jaxkern.covariance.preconditioner import Preconditioner
from jaxkern.covariance.solve import Solver, as_solution
from jaxkern.gp.inference.iterative.control_variate import control_variate
from jaxkern.numerics.poison import or_impossible
from jaxkern.numerics.status import Report
from jaxkern.numerics.trees import add, along, pull_back


def log_density(
    solver: Solver, C: Covariance, r: Float[Array, "n p"], probes: int
) -> tuple[Float[Array, ""], Float[Array, ""], Report]:
    """An estimate of Σⱼ log N(r[:, j]; 0, C), its standard error, and how the solves went.

    log det C = log det P + tr log(P⁻¹C), and only the trace is estimated. One run of conjugate
    gradients serves the targets, the trace and the gradient.
    """
    (n, p), P = r.shape, solver._preconditioner(C)
    Z = P.probes(jax.random.key(solver.seed), probes, solver.mesh)
    B = jnp.hstack([r, Z])
    # The value's error is of the order of the residual's square.
    run, report = solver._run(C, P, B, solver.tol or (1e-3 if r.dtype == jnp.float64 else 1e-2))
    fit = jnp.sum(run.solution[:, :p] * (jax.lax.stop_gradient(r) + run.residual[:, :p]))
    traces = run.log_form[p:]
    value = -0.5 * (fit + p * (P.log_determinant() + jnp.mean(traces) + n * math.log(2 * math.pi)))
    error = 0.5 * p * jnp.std(traces, ddof=1) / probes**0.5
    value = or_impossible(value)
    return _as_log_density((C, r), value, Z, run.solution, P, solver=solver), error, report


@eqx.filter_custom_jvp
def _as_log_density(
    problem: Any, value: Array, Z: Array, A: Array, P: Preconditioner, *, solver: Solver
) -> Array:
    return value


@_as_log_density.def_jvp
def _log_density_jvp(primals: Any, tangents: Any, *, solver: Solver) -> tuple[Array, Array]:
    # The tangent is ½αᵀdCα − αᵀdr − (p/2)·tr(C⁻¹dC), and the trace is E[(C⁻¹z)ᵀ dC (P⁻¹z)].
    (C, r), _, Z, A, P = primals
    p, W = r.shape[1], P.solve(Z, solver.mesh)
    # With their own derivatives, the solves make second derivatives unbiased too.
    A = as_solution((C, jnp.hstack([r, Z])), A, P, solver=solver)
    right = 0.5 * jnp.hstack([A[:, :p], W * (-p / W.shape[1])])
    (sampled,) = pull_back(lambda C: contract(C, A, right, solver.mesh), jnp.ones((), r.dtype), C)
    control = jax.tree.map(lambda leaf: -0.5 * p * leaf, control_variate(P, C, W, solver.mesh))
    slopes = add(sampled, control), -A[:, :p]
    return _as_log_density(*primals, solver=solver), along(slopes, tangents[0])

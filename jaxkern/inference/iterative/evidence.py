"""The log marginal likelihood and its gradient, estimated from random probes."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.core.arrays import add, along, pull_back
from jaxkern.core.errors import or_impossible
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import Covariance, contract
from jaxkern.covariance.nystrom import block_size, cross_and_diagonal, landmark_gram
from jaxkern.covariance.solve import Preconditioner, Solver, as_solution, preconditioner
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import cross_product, mirror, times_lower
from jaxkern.runtime.status import Report
from jaxkern.runtime.tiles import from_tiles, stream, take, to_tiles

# A control variate for the gradient of log det C (Wenger et al., 2022).
#
# It is the gradient in C of ⟨M, P(C)⟩, where P = Q + D is the preconditioner, and M = P⁻¹ − WWᵀ is
# held constant. For W = P⁻¹·probes/√s its expectation is zero. Added to the probes' estimate of the
# gradient, it cancels the error of that estimate as far as P resembles C.
#
# P has the diagonal of C, and Q off it. With N the part of M off its diagonal, and
# H = k(X, Z) k(Z, Z)⁻¹ = LUᵀ,
#
#     ⟨M, dP⟩ = ⟨diag M, diag dC⟩ + 2⟨NH, dk(X, Z)⟩ − ⟨HᵀNH, dk(Z, Z)⟩.
#
# The first two terms are sums over rows, and so is LᵀNL, which gives the third.


class _Rows(NamedTuple):
    """A tile of rows. Padding has zeros for V, W and `real`."""

    features: Any
    D: Float[Array, " b"]
    V: Float[Array, "b r"]  # D^-½ L
    W: Float[Array, "b s"]
    real: Float[Array, " b"]

    @property
    def L(self) -> Float[Array, "b r"]:
        return jnp.sqrt(self.D)[:, None] * self.V


class _Shared(NamedTuple):
    """What all the tiles need."""

    kernel: Kernel
    landmarks: Any  # their features
    U: Float[Array, "r r"]
    inverse: Float[Array, "r r"]  # (I + VᵀV)⁻¹
    WL: Float[Array, "s r"]  # WᵀL


def _parts_of_m(shared: _Shared, rows: _Rows) -> tuple[Float[Array, " b"], Float[Array, "b r"]]:
    """A tile's rows of diag M and of NL. By Woodbury's identity, P⁻¹L = D^-½ V (I + VᵀV)⁻¹."""
    solved = matmul(rows.V, shared.inverse)
    diagonal = (rows.real - jnp.sum(solved * rows.V, axis=1)) / rows.D - jnp.sum(rows.W**2, axis=1)
    ML = solved / jnp.sqrt(rows.D)[:, None] - matmul(rows.W, shared.WL)
    return diagonal, ML - diagonal[:, None] * rows.L


def _through_rows(shared: _Shared, rows: _Rows) -> tuple[Any, Any]:
    """A tile's share of the first two terms' gradient and of LᵀNL, and the slopes in its rows."""
    diagonal, NL = _parts_of_m(shared, rows)
    NH = times_lower(NL, shared.U.T)
    d_kernel, d_features, d_landmarks = pull_back(
        cross_and_diagonal, (2 * NH, diagonal), shared.kernel, rows.features, shared.landmarks
    )
    return ((d_kernel, d_landmarks), cross_product(rows.L, NL)), (d_features, diagonal)


def _through_landmarks(shared: _Shared, LNL: Float[Array, "r r"]) -> Any:
    """The third term's gradient."""
    HNH = matmul(matmul(shared.U, mirror(LNL)), shared.U.T)
    return pull_back(landmark_gram, -HNH, shared.kernel, shared.landmarks)


def control_variate(
    P: Preconditioner, C: Covariance, solved_probes: Float[Array, "n s"], mesh: Mesh | None
) -> Covariance:
    """The gradient in C of ⟨M, P(C)⟩, given P⁻¹·probes."""
    (kernel, F, _), W = jax.lax.stop_gradient((C, solved_probes / solved_probes.shape[1] ** 0.5))
    F_tiles, D = to_tiles((F, P.diagonal), block_size(), mesh, "edge")
    W, real = to_tiles((W, jnp.ones_like(P.diagonal)), block_size(), mesh)
    WL = jnp.tensordot(jnp.sqrt(D)[..., None] * W, P.factor, ((0, 1), (0, 1)), precision="highest")
    shared = _Shared(kernel, take(F, P.landmarks), P.whitener, matmul(P.root, P.root.T), WL)

    (slopes, LNL), by_row = stream(
        _through_rows, shared, _Rows(F_tiles, D, P.factor, W, real), mesh
    )
    d_kernel, d_landmarks = add(slopes, _through_landmarks(shared, LNL))
    d_features, d_noise = from_tiles(by_row, len(P.diagonal), mesh)
    # The landmarks are rows too.
    d_features = jax.tree.map(lambda a, b: a.at[P.landmarks].add(b), d_features, d_landmarks)
    return Covariance(d_kernel, d_features, d_noise)


# The log marginal likelihood by stochastic Lanczos quadrature, with a gradient from the solves.


def log_density(
    solver: Solver, C: Covariance, r: Float[Array, "n p"], probes: int
) -> tuple[Float[Array, ""], Float[Array, ""], Report]:
    """An estimate of Σⱼ log N(r[:, j]; 0, C), its standard error, and how the solves went.

    log det C = log det P + tr log(P⁻¹C), and only the trace is estimated. One run of conjugate
    gradients serves the targets, the trace and the gradient.
    """
    # With all of C's diagonal, P takes the most of the determinant.
    (n, p), P = r.shape, preconditioner(C, solver._rank, solver.seed, solver.mesh, share=1)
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

"""A control variate for the gradient of log det C (Wenger et al., 2022).

It is the gradient in C of ⟨M, P(C)⟩, where P = Q + D is the preconditioner, and M = P⁻¹ − WWᵀ is
held constant. For W = P⁻¹·probes/√s its expectation is zero. Added to the probes' estimate of the
gradient, it cancels the error of that estimate as far as P resembles C.

P has the diagonal of C, and Q off it. With N the part of M off its diagonal, and
H = k(X, Z) k(Z, Z)⁻¹ = LUᵀ,

    ⟨M, dP⟩ = ⟨diag M, diag dC⟩ + 2⟨NH, dk(X, Z)⟩ − ⟨HᵀNH, dk(Z, Z)⟩.

The first two terms are sums over rows, and so is LᵀNL, which gives the third.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxkern.covariance.nystrom import block_size, cross_and_diagonal, landmark_gram
from jaxkern.covariance.operator import Covariance
from jaxkern.covariance.preconditioner import Preconditioner
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.execution.sharding import from_tiles, stream, to_tiles
from jaxkern.numerics.execution.tiles import take
from jaxkern.numerics.linalg.triangular import cross_product, mirror, times_lower
from jaxkern.numerics.precision import matmul
from jaxkern.numerics.trees import add, pull_back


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

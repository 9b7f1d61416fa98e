"""Sparse variational inference on inducing points (Titsias, 2009)."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from jaxkern.core.arrays import add, along, is_traced, pull_back, to_host
from jaxkern.core.columns import CATEGORIES, UNREADABLE
from jaxkern.core.errors import about_precision, or_impossible, unless
from jaxkern.core.frames import Schema, marked, read_any
from jaxkern.core.inputs import as_rows, concrete
from jaxkern.core.parameters import Parameter, Role, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.draws import as_draws, completed_draws
from jaxkern.covariance.matrices import check_like, dense, diagonal, product, rows_per_tile
from jaxkern.covariance.nystrom import (
    as_landmarks,
    block_size,
    cross_and_diagonal,
    landmark_gram,
    nugget,
    spread_rows,
    whitener,
)
from jaxkern.inference.base import Conditioned, Evidence, Inference, kept_rows, with_noise
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.reading import keys_read
from jaxkern.linalg.cholesky import (
    add_diagonal,
    cholesky,
    cross_product,
    inverse_root,
    mirror,
    times_upper,
)
from jaxkern.runtime.pinning import schema_field
from jaxkern.runtime.tiles import as_mesh, from_tiles, map_rows, require_automatic, stream, to_tiles

# Titsias's collapsed bound and its gradient, each in one pass over blocks of rows.
#
# With k(Z, Z)⁻¹ = UUᵀ, A = k(X, Z) U and W = diag(1 / noise), let B = I + AᵀWA and v = B⁻¹AᵀWr.
# The bound is −½[rᵀWr − vᵀBv + p·(log det B + Σ log(2π·noise) + tr W(K − AAᵀ))].


class Problem(NamedTuple):
    """What the bound depends on."""

    kernel: Kernel
    Z: Shaped[Array, "m d"]
    X: Shaped[Array, "n d"]
    r: Float[Array, "n p"]
    noise: Float[Array, " n"]

    def tiles(self, mesh: Mesh | None) -> tuple[Array, Array, Array, Array]:
        """X, r and the noise in blocks, and a mask that is zero in the padding."""
        rows = to_tiles((self.X, self.r, self.noise), block_size(), mesh, "edge")
        return *rows, to_tiles(jnp.ones_like(self.noise), block_size(), mesh)


class Summary(NamedTuple):
    """All that is kept of the rows. The whitened inducing values have the posterior N(v, B⁻¹)."""

    bound: Float[Array, ""]
    U: Float[Array, "m m"]
    B: Float[Array, "m m"]
    root: Float[Array, "m m"]  # B⁻¹ = root·rootᵀ
    v: Float[Array, "m p"]


def _rows(kernel: Kernel, X: Array, G: Any) -> tuple[Array, Array]:
    return cross_and_diagonal(kernel, kernel._features(X), G)


def summarise(problem: Problem, mesh: Mesh | None) -> Summary:
    """One pass over the rows. The bound is NaN where it cannot be computed."""
    kernel, p = problem.kernel, problem.r.shape[1]
    G = kernel._features(problem.Z)
    U = whitener(kernel, G)

    def block(shared: Any, tile: Any) -> tuple[Any, None]:
        (kernel, G, U), (X, r, noise, real) = shared, tile
        cross, variance = _rows(kernel, X, G)
        scale = (real / jnp.sqrt(noise))[:, None]
        # Whitening before squaring keeps the digits when k(Z, Z) is close to singular.
        A, r = scale * times_upper(cross, U), scale * r
        lost = real * variance / noise - jnp.sum(A**2, axis=1)
        rest = jnp.sum(r**2) + p * jnp.sum(real * jnp.log(2 * math.pi * noise) + lost)
        return (cross_product(A, A), matmul(r.T, A).T, rest), None

    (inner, c, rest), _ = stream(block, (kernel, G, U), problem.tiles(mesh), mesh)
    B = add_diagonal(mirror(inner), 1)
    L = cholesky(B)
    v = cho_solve((L, True), c)
    bound = -0.5 * (rest - jnp.sum(c * v)) - p * jnp.sum(jnp.log(jnp.diagonal(L)))
    return Summary(bound, U, B, inverse_root(L), v)


def _gradient(problem: Problem, summary: Summary, mesh: Mesh | None) -> Problem:
    # With e = r − Av and S = p(I − B⁻¹), the slope in A is W(evᵀ + AS), and AᵀWe = v.
    kernel, (n, p), (_, U, B, root, v) = problem.kernel, problem.r.shape, summary
    G, back = eqx.filter_vjp(lambda kernel, Z: kernel._features(Z), kernel, problem.Z)
    S = p * add_diagonal(-matmul(root, root.T), 1)

    def block(shared: Any, tile: Any) -> tuple[Any, Any]:
        (kernel, G, U, SU, v, alpha), (X, r, noise, real) = shared, tile
        (cross, variance), pull = eqx.filter_vjp(_rows, kernel, X, G)
        A, w = times_upper(cross, U), real / noise
        e, T = r - matmul(A, v), matmul(A, SU)
        d_kernel, d_X, d_G = pull((w[:, None] * (T + matmul(e, alpha.T)), -0.5 * p * w))
        squares = jnp.sum(e**2, axis=1) + p * variance - jnp.sum(T * cross, axis=1)
        return (d_kernel, d_G), (d_X, -w[:, None] * e, 0.5 * w * (w * squares - p))

    shared = kernel, G, U, matmul(S, U.T), v, matmul(U, v)
    through_rows, rows = stream(block, shared, problem.tiles(mesh), mesh)
    inner = matmul(v, v.T) + p * add_diagonal(B, -1) - S
    through_gram = pull_back(landmark_gram, -0.5 * matmul(matmul(U, inner), U.T), kernel, G)
    d_kernel, d_G = add(through_rows, through_gram)
    through_features, d_Z = back(d_G)
    return Problem(add(d_kernel, through_features), d_Z, *from_tiles(rows, n, mesh))


@eqx.filter_custom_jvp
def bound(problem: Problem, *, mesh: Mesh | None) -> Float[Array, ""]:
    """The bound, or −inf where it cannot be computed."""
    return or_impossible(summarise(problem, mesh).bound)


@bound.def_jvp
def _bound_jvp(primals: Any, tangents: Any, *, mesh: Mesh | None) -> tuple[Array, Array]:
    (problem,) = primals
    summary = summarise(problem, mesh)
    return or_impossible(summary.bound), along(_gradient(problem, summary, mesh), *tangents)


# Past this many rows, draws use products with the kernel in place of a Cholesky factor.
_DENSE_DRAWS = 4096
_DRAW_TOL = 0.01
_DRAW_STEPS = 2000
# The rounding errors, in nats for each row, past which a bound or a posterior is refused.
_LOST_BOUND, _LOST_POSTERIOR = 0.05, 1.0


def as_inducing_points(points: Any) -> tuple[Any, Schema]:
    """A user's `inducing_points` as rows, and what their columns are."""
    if isinstance(points, int):
        raise ValueError(
            f"inducing_points is {points}, but must be an array of points. To pick that many, use "
            f"select_inducing_points(kernel, X, {points})."
        )
    points, schema = read_any(points, "inducing_points")
    return as_rows(points, "inducing_points"), schema


def ready_for(method: Any, kernel: Any, X: Any, schema: Schema) -> Any:
    """A model's method or approximation, for the rows X that were read as `schema`."""
    if hasattr(method, "method"):
        inner = ready_for(method.method, kernel, X, schema)
        method = method if inner is method.method else replace(method, method=inner)
    elif isinstance(method, Inference):
        method = method._for_inputs(kernel, X)
        kernel = method._through_points(kernel, len(schema.names)) if schema.names else kernel
    # Inducing points need only the columns that their kernel reads.
    columns = marked(schema.columns, keys_read(kernel)) if schema.columns else None
    return with_points_as(method, Schema(columns))


def with_points_as(method: Any, schema: Schema) -> Any:
    """The method, with any inducing points that came as a frame in the training inputs' columns."""
    own = getattr(method, "_schema", Schema())
    if not own.columns or own == schema:
        return method
    if schema.columns:
        points = schema.recoded(to_host(method.inducing_points), own, "inducing_points")
        return replace(method, inducing_points=points, _schema=schema)
    for column in own.columns:
        if column.kind in (CATEGORIES, UNREADABLE):
            raise ValueError(
                f"inducing_points holds {column.kind} in column {column.name!r}, but X is a plain "
                "array. Give both as frames, or both as numbers."
            )
    return method


def _rounding(problem: Problem) -> Float[Array, ""]:
    """A row's terms (r² + k(x, x)) / noise all but cancel in the bound, unlike their rounding."""
    kernel, _, X, r, noise = jax.lax.stop_gradient(problem)
    terms = (jnp.mean(r**2, axis=1) + diagonal(kernel, X)) / noise
    return jnp.finfo(r.dtype).eps * jnp.mean(terms)


def _nugget_rules(problem: Problem) -> Bool[Array, ""]:
    """Whether the points miss little but their own nugget, and that costs over a nat."""
    kernel, Z, X, _, noise = jax.lax.stop_gradient(problem)
    rows, G = spread_rows(len(X), 256, 0), kernel._features(Z)
    cross, variance = _rows(kernel, X[rows], G)
    missed = jnp.mean(
        (variance - jnp.sum(matmul(cross, whitener(kernel, G)) ** 2, axis=1)) / noise[rows]
    )
    cost = nugget(noise.dtype) * jnp.mean(variance / noise[rows])
    return (missed < 2 * cost) & (len(X) * missed / 2 > 1)


class Bound(Evidence):
    """The likelihood of `Sparse`."""

    swamped: Bool[Array, ""]
    biased: Bool[Array, ""]

    def _is_biased(self) -> Array:
        return self.biased

    def checked(self) -> Array:
        if not is_traced(self.swamped) and self.swamped:
            message = (
                f"Sparse's bound is lost in the rounding of {self.value.dtype}: the kernel's "
                "variance or the squared targets are too many times the noise variance. Take an "
                "offset out of y with ConstantMean, use a larger noise_variance, or work in "
                "float64."
            )
            raise ValueError(about_precision(message))
        return self.value


class Sparse(Inference):
    """Inference through m inducing points Z: O(n·m²) time, and O(m²) memory beside the data.

    With Q = k(X, Z) k(Z, Z)⁻¹ k(Z, X), `log_marginal_likelihood` is the collapsed lower bound
    log N(y; m(X), Q + noise) − ½ tr(noise⁻¹(K − Q)), which is exact when Z holds every row of X.
    The diagonal of k(Z, Z) is raised by 4e-11 of itself (2e-5 in float32), so points may meet;
    the result is still a lower bound. Every row needs a positive noise variance.

    Attributes:
        inducing_points: Z, of shape `(m, d)`, `(m,)` for one column, or a frame, which is read by
            name. `fit` trains them, unless `frozen=lambda gp: gp.inference.inducing_points`.
        mesh: A `jax.sharding.Mesh`, between all of whose devices the rows are split.

    Example:
        ```python
        X = jnp.linspace(0, 10, 5000)
        points = jk.select_inducing_points(jk.RBF(), X, 20)
        gp = jk.GP(jk.RBF(), noise_variance=0.01, inference=jk.Sparse(points))
        jk.log_marginal_likelihood(gp, X, jnp.sin(X))
        ```
    """

    inducing_points: Parameter = declare(Role(units="x"))
    mesh: Mesh | None = eqx.field(static=True, default=None)
    _schema: Schema = schema_field()

    def __init__(self, inducing_points: Any, *, mesh: Mesh | None = None):
        self.inducing_points, self._schema = as_inducing_points(inducing_points)
        self.mesh = as_mesh(mesh)

    @property
    def _inducing_points(self) -> Array:  # type: ignore[override]
        return self.inducing_points

    def _check_problem(self, kernel: Kernel, X: Array, noise: Callable[[], Any]) -> None:
        require_automatic(X, self.mesh)
        check_like(kernel, self.inducing_points, X, "inducing_points", "X has shape")
        if (variances := concrete(noise())) is not None and not np.all(variances):
            raise ValueError(
                "noise_variance is 0, but Sparse divides by each row's noise: without any, its "
                "bound is −inf. Give a positive noise_variance or y_variance, or use Exact."
            )

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        problem = Problem(kernel, as_landmarks(kernel, self.inducing_points, X), X, residual, noise)
        swamped = _rounding(problem) > _LOST_BOUND
        biased = _nugget_rules(problem) if noise.dtype == jnp.float32 else jnp.asarray(False)
        return Bound(
            or_impossible(unless(swamped, bound(problem, mesh=self.mesh))), swamped, biased
        )

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> "Induced":
        Z = as_landmarks(kernel, self.inducing_points, X)
        problem = Problem(kernel, Z, X, residual, noise)
        value, U, _, root, v = summarise(problem, self.mesh)
        failed = jnp.isnan(value) | (_rounding(problem) > _LOST_POSTERIOR)
        state = Induced(Z, matmul(U, v), unless(failed, jnp.zeros_like(value)), U, root, v)
        return state.having_seen(kernel, X, kept_rows(kernel, X, noise))

    def _update(
        self, state: "Induced", kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> "Induced":
        # In the coordinates that whiten q(u), the new rows are a Bayesian linear regression.
        scale = jax.lax.rsqrt(noise)[:, None]
        A = matmul(dense(kernel, X, state.centers), state.whitener)
        B = scale * matmul(A, state.root)
        L = cholesky(add_diagonal(matmul(B.T, B), 1))
        step = cho_solve((L, True), matmul(B.T, scale * (residual - matmul(A, state.values))))
        values = state.values + matmul(state.root, step)
        if state.sums is not None:
            state = state.having_seen(kernel, X, kept_rows(kernel, X, noise))
        return replace(
            state,
            coefficients=matmul(state.whitener, values),
            jitter=jnp.where(jnp.isnan(values).any(), jnp.nan, state.jitter),
            root=solve_triangular(L, state.root.T, lower=True).T,
            values=values,
        )

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        if len(X) <= _DENSE_DRAWS:
            return super()._sample_prior(key, kernel, X, count, p)
        Z = as_landmarks(kernel, self.inducing_points, X)
        U = whitener(kernel, kernel._features(Z))
        v, identity = jnp.zeros((len(Z), p), U.dtype), jnp.eye(len(Z), dtype=U.dtype)
        return Induced(Z, v, v[0, 0], U, identity, v).sample(key, kernel, X, count)


class Induced(Conditioned):
    """The posterior of `Sparse`, whose size does not depend on the number of rows.

    f(x) = a(x)·u + g(x), where a(x) = k(x, Z)·whitener, u is N(values, root·rootᵀ), and g keeps
    its prior, with covariance k(x, z) − a(x)·a(z).
    """

    whitener: Float[Array, "m m"]
    root: Float[Array, "m m"]
    values: Float[Array, "m p"]
    # For each part of a sum, Σ k(Z, x) over the training rows; and their number.
    sums: Float[Array, "parts m"] | None = None
    count: Float[Array, ""] | None = None

    def having_seen(self, kernel: Kernel, X: Array, kept: Bool[Array, " n"]) -> "Induced":
        """The state with what centring a component needs of these further rows."""
        if not isinstance(kernel, Sum):
            return self
        ones = kept.astype(self.values.dtype)
        sums = jnp.stack([product(part, self.centers, X, ones) for part in kernel.kernels])
        if self.sums is None or self.count is None:
            return replace(self, sums=sums, count=ones.sum())
        return replace(self, sums=self.sums + sums, count=self.count + ones.sum())

    def _averaging(self, kernel: Sum, indices: tuple[int, ...]) -> Array:
        # Kernel quadrature, which is exact for a posterior mean.
        if self.sums is None or self.count is None:
            return super()._averaging(kernel, indices)
        part = replace(kernel, kernels=tuple(kernel.kernels[i] for i in indices))
        U = whitener(part, part._features(self.centers))
        return matmul(U, matmul(self.sums[np.array(indices)].sum(axis=0), U)) / self.count

    def _against(self, method: Inference, kernel: Kernel, weights: Array) -> "Induced":
        a = matmul(matmul(weights, dense(kernel, self.centers)), self.whitener)
        return replace(self, values=matmul(self.root, matmul(a, self.root))[:, None])

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        centers = kernel._features(self.centers)

        def tile(rows: Any) -> tuple[Array, Array]:
            A = matmul(kernel._block(rows, centers), self.whitener)
            unexplained = jnp.maximum(kernel._diagonal(rows) - jnp.sum(A**2, axis=1), 0)
            return matmul(A, self.values), unexplained + jnp.sum(matmul(A, self.root) ** 2, axis=1)

        return map_rows(tile, kernel._features(X), rows_per_tile(4 * len(self.centers)))

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        A = matmul(dense(kernel, X, self.centers), self.whitener)
        kept = matmul(A, self.root)
        return dense(kernel, X) - matmul(A, A.T) + matmul(kept, kept.T)

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        if len(X) <= _DENSE_DRAWS:
            return super().sample(key, kernel, X, count)
        (m, p), (first, second) = self.values.shape, jax.random.split(key)
        normals = jax.random.normal(second, (m, count * p), self.values.dtype)
        columns = completed_draws(
            first,
            kernel,
            kernel._features(X),
            (kernel._features(self.centers), self.whitener),
            jnp.tile(self.values, (1, count)) + matmul(self.root, normals),
            accuracy=_DRAW_TOL * jnp.mean(self.moments(kernel, X)[1]),
            max_steps=_DRAW_STEPS,
            mesh=None,
        )
        return as_draws(columns, count)

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Array:
        # Exchange the prior draw's inducing values, which carry the nugget, for the posterior's.
        U, (first, second) = self.whitener, jax.random.split(key)
        values = with_noise(first, values, nugget(U.dtype) * diagonal(kernel, self.centers))
        normals = jax.random.normal(second, values.shape, U.dtype)
        return matmul(U, matmul(U.T, values) - matmul(self.root, normals))

    def checked(self) -> "Induced":
        if not is_traced(self.jitter) and math.isnan(self.jitter):
            message = (
                f"The inducing points' posterior does not factorise in {self.jitter.dtype}, or is "
                "lost in its rounding. Check that the kernel is finite and positive semi-definite "
                "on these inputs, use a larger noise_variance, or work in float64."
            )
            raise ValueError(about_precision(message))
        return self

"""Inference for independent groups, in time that is linear in their number.

The groups' own terms and the noise have a block-diagonal covariance D. The terms that they share
are Au + g, as under `Sparse`: u is standard normal, and g keeps its prior. So u is a trend whose
coefficients have a prior, and the evidence is log N(y; 0, D + AAᵀ) − ½ Σ var(g) / noise.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_rows, concrete
from jaxkern.core.parameters import Parameter, Role, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import dense, diagonal
from jaxkern.covariance.nystrom import as_landmarks, whitener
from jaxkern.inference.base import AtRows, Conditioned, Evidence, Inference, Smoother
from jaxkern.inference.exact import Exact
from jaxkern.inference.panel.blocks import by_blocks
from jaxkern.inference.panel.effects import by_effects, owners_of
from jaxkern.inference.panel.groups import Sizes, Within, in_classes, numbered, parts_of, sizes_of
from jaxkern.inference.sparse import as_inducing_points
from jaxkern.inference.trend import Coefficients, eliminated, with_basis
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.reading import columns_read, has_groups
from jaxkern.linalg.cholesky import add_diagonal
from jaxkern.observe.functionals import Observations
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.callbacks import ask_host
from jaxkern.runtime.pinning import schema_field

_DENSE = 4096  # rows, up to which one matrix serves for groups of unknown sizes
_OTHERS = "inference=Exact(), Vecchia() or Iterative()"


def _column(kernel: Kernel, d: int) -> int | None:
    """That of the labels: the one that most parts are grouped by, and of those the first."""
    found = [j for part in parts_of(kernel) for j in dict.fromkeys(part._grouped_by(range(d)))]
    return max(found, key=found.count, default=None)


def _are_own(kernel: Kernel, d: int, column: int | None) -> list[bool]:
    """For each part of the sum, whether the groups are independent under it."""
    if kernel._is_encoded:
        raise ValueError(
            f"Panel takes no derivatives, integrals or correlated outputs. Use {_OTHERS}."
        )
    return [column in part._grouped_by(range(d)) for part in parts_of(kernel)]


def _split(kernel: Kernel, d: int, column: int | None) -> tuple[Any, Any]:
    """The sum of the groups' own parts, and that of the shared ones. Either may be None."""
    pairs = list(zip(parts_of(kernel), _are_own(kernel, d, column), strict=True))
    own, shared = ([part for part, is_own in pairs if is_own == side] for side in (True, False))
    return tuple(Sum(tuple(parts)) if parts else None for parts in (own, shared))  # type: ignore[return-value]


class Basis(eqx.Module):
    """A = k(X, points)·whitener, for the shared terms or for some of them."""

    points: Array
    whitener: Float[Array, "m m"]

    def at(self, kernel: Kernel, X: Array) -> tuple[Float[Array, "n m"], Float[Array, " n"]]:
        """A, and the variance of g."""
        A = matmul(dense(kernel, X, self.points), self.whitener)
        return A, jnp.maximum(diagonal(kernel, X) - jnp.sum(A**2, axis=1), 0)


class Pooled(Conditioned):
    """The posterior of `Panel`. With shared terms, `within` is that of `Coefficients.columns`."""

    residual: Float[Array, "n p"]
    noise: Float[Array, " n"]
    within: Conditioned
    column: int = eqx.field(static=True)
    basis: Basis | None = None
    shared: Coefficients | None = None

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> Self:
        own = np.flatnonzero(_are_own(kernel, self.centers.shape[1], self.column))
        kept = tuple(i for i, part in enumerate(own) if part in indices)
        return replace(self, within=self.within.restricted(kernel, kept))

    def _joint(self, kernel: Kernel, X: Array) -> AtRows:
        own, shared = _split(kernel, self.centers.shape[1], self.column)
        zeros = functools.partial(jnp.zeros, dtype=self.noise.dtype)
        if own is None:
            nothing = zeros((len(X), self.within.coefficients.shape[1])), zeros(len(X))
            f = AtRows(lambda: nothing, lambda: zeros((len(X), len(X))), None)  # type: ignore[arg-type]
        else:
            f = self.within._at(own, X)
        if self.basis is None or self.shared is None:
            return f
        if shared is None:
            return self.shared.added_to(f, zeros((len(X), len(self.shared.root))))
        A, rest = self.basis.at(shared, X)
        f = self.shared.added_to(f, A)
        mean, variance = f.moments()
        return f._replace(
            moments=lambda: (mean, variance + rest),
            covariance=lambda: f.covariance() + dense(shared, X) - matmul(A, A.T),
        )

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        return self._joint(kernel, X).moments()

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        return self._joint(kernel, X).covariance()

    def _weights(self) -> Array:
        if self.basis is not None:
            raise ValueError(
                "With inducing points, a posterior under Panel has no mean_function. Use "
                "predict(posterior, X).mean, or inference=Exact()."
            )
        return self.coefficients


class _Factor(NamedTuple):
    """The whole regression. `rest` is the variance of g."""

    within: Within
    noise: Float[Array, " n"]
    basis: Basis | None = None
    A: Any = None
    rest: Any = 0

    def solved(self) -> tuple[Smoother, Any, Any]:
        """The smoother; and with shared terms, the root M of u's covariance, and D⁻¹AM."""
        if self.basis is None:
            return self.within.smoother(), None, None
        both, root, solved = with_basis(self.within.smoother(), self.A, prior=1)
        smoother = both._replace(
            variance=lambda: both.variance() + self.rest,
            log_det=lambda: both.log_det() + jnp.sum(self.rest / self.noise),
        )
        return smoother, root, solved


class Panel(Inference):
    """Inference for a sum of `Grouped` terms on one column: exact, and linear in the groups.

    Random intercepts and slopes take time that is linear in the rows, however large a group is.
    Any other kernel takes a Cholesky factor for each group. Terms that the groups share go through
    the inducing points, and the evidence is then a lower bound, as under `Sparse`. Every row needs
    a positive noise variance.

    Under `jit` or `vmap`, close over `X`, so that the groups' sizes are known. If `X` is traced,
    intercepts and slopes are as quick. Other kernels then take one dense matrix on up to 4,096
    rows. Beyond that they need the model of an earlier `fit` or `condition` on groups at least as
    large, and give `-inf` or NaN if the rows do not fit those.

    Attributes:
        inducing_points: For any shared terms: rows like those of X, or only the columns that those
            terms read. `fit` trains them, unless `frozen="inference"`.

    Example:
        ```python
        X = jnp.array([[0, 0.0], [0, 1.0], [1, 0.5], [1, 1.5]])  # a subject, and a time
        kernel = jk.Columns(jk.RBF(), [1]) + jk.Grouped(jk.Matern32(), 0)
        gp = jk.GP(kernel, inference=jk.Panel([0.0, 0.75, 1.5]))
        jk.log_marginal_likelihood(gp, X, [0.1, 0.9, 0.2, 1.3])
        ```
    """

    inducing_points: Parameter = declare(Role(units="x", may_be_none=True), default=None)
    _schema: Schema = schema_field()
    # The sizes of the last groups that were counted, and whether those are the rows at hand.
    _sizes: Sizes = eqx.field(static=True, default=(), init=False, repr=False)
    _is_counted: bool = eqx.field(static=True, default=False, init=False, repr=False)
    _held: tuple[Array, ...] | None = declare(
        Role(fixed=True), default=None, init=False, repr=False
    )

    def __init__(self, inducing_points: Any = None):
        if inducing_points is not None:
            self.inducing_points, self._schema = as_inducing_points(inducing_points)

    def _through_points(self, kernel: Kernel, d: int) -> Any:
        return _split(kernel, d, _column(kernel, d))[1]

    def _for_inputs(self, kernel: Kernel, X: Any) -> Self:
        if isinstance(X, Observations):
            X = X._rows[:, : X.shape[1]]
        d = (X := as_rows(X)).shape[1]
        if (column := _column(kernel, d)) is None:
            return self
        method = replace(self, _is_counted=(rows := concrete(X)) is not None)
        if rows is not None:
            method = replace(method, _sizes=sizes_of(rows[:, column]))
        if self.inducing_points is None or self._schema.columns:
            return method
        read = columns_read(self._through_points(kernel, d), d)
        return replace(method, inducing_points=_widened(self.inducing_points, d, read, column))

    def _check_problem(self, kernel: Kernel, X: Array, noise: Callable[[], Any]) -> None:
        self._parts(kernel, X)
        if (variances := concrete(noise())) is not None and not np.all(variances):
            raise ValueError(
                "noise_variance is 0, but Panel divides by each row's noise. Give a positive "
                "noise_variance or y_variance, or use inference=Exact()."
            )

    def _parts(self, kernel: Kernel, X: Array) -> tuple[int, Kernel, Kernel | None]:
        """The column of labels, the groups' own terms and the shared ones; or a refusal."""
        own, shared = _split(kernel, X.shape[1], column := _column(kernel, X.shape[1]))
        if column is None:
            raise ValueError(
                "Panel needs a sum with a Grouped term, but the kernel has none. Write "
                f"c * (k1 + k2) as c * k1 + c * k2, or use {_OTHERS}."
            )
        if shared is not None and self.inducing_points is None:
            name = "Grouped on another column" if has_groups(shared) else shared.kernels[0]._name
            raise ValueError(
                f"The kernel has a term that all groups share, {name}, but Panel has no "
                f"inducing_points for it. Give Panel(points), or use {_OTHERS}. A common level or "
                "slope belongs in a Trend."
            )
        return column, own, shared

    def _layout(self, own: Kernel, X: Array, column: int) -> tuple[Array, ...]:
        """The result of `numbered` or of `in_classes`, or nothing for one dense matrix."""
        n, sizes = len(X), self._sizes
        if self._held is not None and len(self._held[-1]) == n:
            return self._held
        find: Any
        if owners_of(own, X):
            count = sum(count for count, _ in sizes) if self._is_counted else n
            find, shapes = functools.partial(numbered, count=count), [(count,), (n,)]
        elif not self._is_counted and n <= _DENSE:
            return ()
        elif sum(count * size for count, size in sizes) >= n:
            find, shapes = functools.partial(in_classes, sizes=sizes), [*sizes, (n,)]  # type: ignore[list-item]
        else:
            raise ValueError(
                f"X is traced, so Panel cannot know the sizes of the groups in its {n:,} rows. "
                "Close over X, or use the model of a fit or a condition on it outside jit."
            )

        def answer(labels: np.ndarray) -> tuple[np.ndarray, ...]:
            return tuple(part.astype(np.int32) for part in find(labels))

        if (rows := concrete(X)) is not None:
            return answer(rows[:, column])  # type: ignore[return-value]
        types = tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes)
        return tuple(ask_host(answer, types, X[:, column]))

    def _prepare(self, kernel: Kernel, X: Array) -> Self:
        column, own, _ = self._parts(kernel, X)
        return replace(self, _held=self._layout(*constant((own, X)), column) or None)

    def _holding(self, kernel: Kernel, X: Array, noise: Array) -> Self:
        return self._prepare(kernel, X)

    def _factor(self, kernel: Kernel, X: Array, noise: Array) -> _Factor:
        column, own, shared = self._parts(kernel, X)
        if layout := self._layout(own, X, column):
            within = (by_effects if owners_of(own, X) else by_blocks)(
                own, X, noise, column, *layout
            )
        else:
            within = _as_one_block(own, X, noise)
        if shared is None:
            return _Factor(within, noise)
        Z = as_landmarks(shared, self.inducing_points, X)
        basis = Basis(Z, whitener(shared, shared._features(Z)))
        return _Factor(within, noise, basis, *basis.at(shared, X))

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        return self._factor(kernel, X, noise).solved()[0]

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        return self._smoother(kernel, X, noise).solve(B)[1]

    def _products(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Array, Array]:
        factor, k = self._factor(kernel, X, noise), B.shape[1]
        G, volume = factor.within.products(B if factor.basis is None else jnp.hstack([B, factor.A]))
        volume += jnp.sum(jnp.log(2 * math.pi * noise))
        if factor.basis is None:
            return G, volume
        G, log_det = eliminated(add_diagonal(G, (np.arange(len(G)) >= k).astype(G.dtype)), k)
        return G, volume + log_det + jnp.sum(factor.rest / noise)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        G, volume = self._products(kernel, X, residual, noise)
        return Evidence(or_impossible(-(jnp.trace(G) + len(G) * volume) / 2))

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Pooled:
        factor, shared, columns = self._factor(kernel, X, noise), None, residual
        if factor.basis is not None:
            _, root, solved = factor.solved()
            shared = Coefficients(matmul(root, matmul(solved.T, residual)), root)
            columns = shared.columns(residual, factor.A)
        within = factor.within.condition(columns)
        alpha = within.coefficients[:, : residual.shape[1]]
        jitter, column = unless(jnp.isnan(alpha).any(), within.jitter), self._parts(kernel, X)[0]
        return Pooled(X, alpha, jitter, residual, noise, within, column, factor.basis, shared)

    def _update(
        self, state: Any, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> Pooled:
        old, new = (state.centers, state.residual, state.noise), (X, residual, noise)
        return self._condition(kernel, *map(jnp.concatenate, zip(old, new, strict=True)))

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        factor = self._factor(kernel, X, noise)
        (smoother, _, solved), precision = factor.solved(), factor.within.precision()
        if factor.basis is not None:
            precision -= jnp.sum(solved**2, axis=1)
        return smoother.solve(residual)[1] / precision[:, None], 1 / precision + factor.rest


def _as_one_block(kernel: Kernel, X: Array, noise: Array) -> Within:
    smoother = (exact := Exact())._smoother(kernel, X, noise)
    return Within(
        lambda: smoother,
        lambda B: (matmul(B.T, smoother.solve(B)[1]), smoother.log_det()),
        lambda: 1 / exact._leave_one_out(kernel, X, noise[:, None], noise)[1],
        lambda B: exact._condition(kernel, X, B, noise),
    )


def _widened(points: Array, d: int, read: Sequence[int], column: int) -> Array:
    """Points with all d columns, from those that are read or from all but the labels."""
    if (width := points.shape[1]) == d:
        return points
    for places in read, [j for j in range(d) if j != column]:
        if len(places) == width:
            points, eye = to_host(points), np.eye(d, dtype=points.dtype)
            return namespace(points).sum(points[..., None] * eye[np.array(places)], axis=1)
    raise ValueError(
        f"inducing_points has shape {points.shape}, but must have the {len(read)} column(s) that "
        f"the shared terms read, or all {d} of X. A frame is read by name."
    )

"""Draws of f as functions, by Matheron's rule on a prior of random waves (Wilson et al., 2020)."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import is_traced
from jaxkern.core.errors import unless
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_count, as_numbers, float_dtype, require_key
from jaxkern.core.parameters import cast, checked, replace
from jaxkern.covariance.draws import draw_paths, path_values
from jaxkern.covariance.matrices import check_like, product
from jaxkern.gp.mixture import refuse_mixture
from jaxkern.gp.model import Model
from jaxkern.gp.posterior import Posterior, require_posterior
from jaxkern.inference.base import Conditioned
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.spectra import Plane, Waves
from jaxkern.kernels.stationary import require_harmonics
from jaxkern.means import Mean, Trend, mean_values
from jaxkern.observe.functionals import INTEGRAL, Rows, from_layout, observed, points_of, slots_of
from jaxkern.observe.kernels import over
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import (
    Result,
    Traces,
    pinned,
    remembering,
    restored,
    schema_field,
    stored,
    traces_field,
)
from jaxkern.runtime.programs import program

_TOO_MANY = "Ask for fewer draws, or lower num_features."


class FunctionDraws(Result):
    """The result of `sample_functions`: draws of f that are the same function at every call.

    `draws(x)` gives each draw's value at one point, and `draws.evaluate(X)` at many. `draws[i]` is
    one draw, with the same two methods, so `jax.grad(draws[0])` is its derivative.
    """

    _kernel: Kernel
    _mean: Mean
    _centers: Rows  # a prior has no rows here
    _coefficients: Float[Array, "*draws p n"]
    _paths: tuple[Waves | Plane, ...]
    _output_shape: tuple[int, ...] = eqx.field(static=True)
    _traces: Traces | None = traces_field()
    _schema: Schema = schema_field()

    def _pinned_at(self) -> tuple[Any, Any]:
        return (self._kernel, self._mean), self._centers

    @follows_data
    def __call__(self, x: Any) -> Float[Array, "*draws_and_outputs"]:
        """The values at one point of shape `(d,)`, or at a scalar when d = 1."""
        x = as_numbers(self._schema.point(x), "x")
        if (x.shape or (1,)) != self._centers.shape[1:]:
            raise ValueError(
                f"x has shape {x.shape}, but the draws take one point, of shape "
                f"{self._centers.shape[1:]}. For many, use draws.evaluate(X). For a prior on "
                "several columns, give sample_functions num_columns."
            )
        return jnp.squeeze(self._at(x.reshape(1, -1), "x"), self._coefficients.ndim - 2)

    @follows_data
    def evaluate(self, X: Any) -> Float[Array, "*draws_rows_and_outputs"]:
        """The values at the rows of `X`, shaped as `sample` gives them, in tiles."""
        return self._at(self._schema.numbers(X), "X")

    def _at(self, X: Any, name: str) -> Array:
        known = "the training inputs" if len(self._centers) else "num_columns asks for rows like"
        return _evaluate(restored(self), check_like(self._kernel, X, self._centers, name, known))

    def __len__(self) -> int:
        if self._coefficients.ndim == 2:
            raise TypeError("One draw has no length, and cannot be indexed.")
        return len(self._coefficients)

    @follows_data
    def __getitem__(self, index: Any) -> Self:
        """One draw, or a slice of them. A traced index out of range gives NaN."""
        rows = np.arange(len(self))
        index = index if is_traced(index) else rows[index]
        own = self._coefficients, self._paths
        coefficients, paths = jax.tree.map(
            lambda leaf: jnp.asarray(leaf).at[index].get(mode="fill"), own
        )
        return replace(self, _coefficients=coefficients, _paths=paths)

    def __repr__(self) -> str:
        count = self._coefficients.shape[:-2] or (1,)
        return f"FunctionDraws(num_samples={count[0]}, num_columns={self._centers.shape[1]})"


def _on_paths(
    kernel: Kernel, paths: Any, X: Rows, origin: Array | None
) -> Float[Array, "*batch m"]:
    if INTEGRAL in slots_of(X):
        raise ValueError("sample_functions takes no integrals, as data or as rows. Use sample.")
    shape = jax.eval_shape(lambda: path_values(kernel, paths, points_of(X), origin)).shape
    columns = observed(lambda Z: path_values(kernel, paths, Z, origin).reshape(-1, len(Z)).T, X)
    return columns.T.reshape(shape)


@program
def _evaluate(draws: FunctionDraws, X: Array) -> Array:
    kernel, centers, n = draws._kernel, draws._centers, len(draws._centers)
    values = _on_paths(kernel, draws._paths, X, points_of(centers)[:1] if n else None)
    if n:
        columns = draws._coefficients.reshape(-1, n).T
        values += product(kernel, X, centers, columns).T.reshape(values.shape)
    mean = mean_values(draws._mean, X, (len(X), *draws._output_shape))
    return mean + values.mT.reshape(*values.shape[:-2], *mean.shape)


@program(mend=_TOO_MANY)
def _prior_at(
    key: PRNGKeyArray, kernel: Kernel, Z: Array, *, batch: tuple[int, int], size: int
) -> tuple[tuple[Waves | Plane, ...], Float[Array, "count p n"]]:
    paths = draw_paths(key, kernel, origin := points_of(Z)[:1], batch, size)
    return paths, _on_paths(kernel, paths, Z, origin)


@program
def _corrections(key: PRNGKeyArray, state: Conditioned, kernel: Kernel, values: Array) -> Array:
    key = jax.lax.optimization_barrier(key)  # or the compiler draws from a constant key, slowly
    explained = state._explained(key, kernel, values.reshape(-1, len(state.centers)).T)
    return unless(~state.converged, state.coefficients.T - explained.T.reshape(values.shape))


def _from_posterior(key: PRNGKeyArray, source: Posterior, count: int, size: int) -> FunctionDraws:
    model, state, (first, second) = source.model, source._state, jax.random.split(key)
    Z, p = from_layout(state.centers, source._slots), state.coefficients.shape[1]
    # The data see the whole sum, so a component's correction needs draws of the other parts too.
    whole = Sum((model.kernel, *(source._others or ())))
    paths, values = _prior_at(first, whole, Z, batch=(count, p), size=size)
    coefficients = state.checked_values(
        _corrections(second, state, over(whole, Z.shape[1], source._slots), values)
    )
    own = paths[: len(jax.eval_shape(lambda kernel: kernel._terms(points_of(Z)[:1]), model.kernel))]
    return FunctionDraws(model.kernel, model.mean, Z, coefficients, own, source._output_shape)


@program(mend=_TOO_MANY)
def _from_prior(key: PRNGKeyArray, model: Model, *, count: int, size: int, d: int) -> FunctionDraws:
    model, row = cast(model, float_dtype()), jnp.zeros((1, d))
    mean = mean_values(model.mean, row)
    paths = draw_paths(key, model.kernel, row, (count, mean.size), size)
    coefficients = jnp.zeros((count, mean.size, 0))
    return FunctionDraws(model.kernel, model.mean, row[:0], coefficients, paths, mean.shape[1:])


@follows_data
def sample_functions(
    key: PRNGKeyArray,
    /,
    posterior: Posterior | Model,
    n: int,
    *,
    num_features: int = 1024,
    num_columns: int | None = None,
) -> FunctionDraws:
    """n draws of f that can be called and differentiated anywhere, at a linear cost in the points.

    Each is m(x) + g(x) + k(x, X) C⁻¹(y − m(X) − g(X) − ε), where g is a sum of random waves with
    the prior's covariance, ε is a draw of the noise, and C is the covariance of the data. The
    draws are independent, and have the mean and covariance of `predict` for any `num_features`.
    They become Gaussian as it grows.

    The kernel may hold `RBF`, the Matérn kernels, `RationalQuadratic`, `Periodic`,
    `SpectralMixture` and `Constant`, in sums, scalings, products, powers and `Columns`, and also
    `Linear` and `Warped` outside a product.

    Args:
        key: A random key.
        posterior: A posterior or a component of one, or a model for its prior.
        n: The number of draws.
        num_features: How many waves each draw has for each term of a sum.
        num_columns: The number of input columns, which a prior does not know unless it was fitted
            on a frame. By default 1.

    Example:
        ```python
        posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.1), [0.0, 1.0], [0.3, -0.2])
        draws = jk.sample_functions(jax.random.key(0), posterior, 5)
        draws(0.5), jax.grad(draws[0])(0.5), draws.evaluate(jnp.linspace(0, 2, 1000))
        ```
    """
    require_key(key)
    n, size = as_count(n, "n"), as_count(num_features, "num_features")
    d = None if num_columns is None else as_count(num_columns, "num_columns")
    refuse_mixture(posterior, "sample_functions")
    require_harmonics(posterior)
    owner = posterior.model if isinstance(posterior, Posterior) else posterior
    if isinstance(owner, Model) and (owner._shape or isinstance(owner.mean, Trend)):
        raise ValueError(
            "sample_functions takes no correlated outputs, several latent functions or Trend. Use "
            "sample, which draws at given rows."
        )
    if isinstance(posterior, Model):
        d = d or len(posterior._schema.names) or 1
        model = pinned(checked(posterior), jax.ShapeDtypeStruct((1, d), float_dtype()))
        return remembering(stored(_from_prior(key, model, count=n, size=size, d=d)), model._schema)
    require_posterior(posterior)
    if d not in (None, columns := posterior._inputs.shape[1]):
        raise ValueError(f"num_columns is {d}, but the posterior has {columns}. Leave it out.")
    return remembering(
        stored(_from_posterior(key, restored(posterior), n, size)), posterior._schema
    )

"""Several outputs that are correlated: the linear model of coregionalisation."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_host
from jaxkern.core.inputs import as_array, as_mask, as_targets, without_gaps
from jaxkern.core.parameters import Parameter, Scales, amount, replace, start
from jaxkern.gp.model import Data, Unexplained
from jaxkern.gp.noise import as_known_noise, noise_field, zero_in_gaps
from jaxkern.gp.regression import Gaussian, less_offset
from jaxkern.inference.base import Conditioned, Inference
from jaxkern.inference.exact import Exact
from jaxkern.inference.kronecker import Decomposed, Kronecker
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.categorical import Coregional, for_each_output
from jaxkern.means import ConstantMean, Mean, ZeroMean
from jaxkern.observe.functionals import Rows, Slots, as_values, slots_of


def _parts(kernel: Kernel) -> tuple[Kernel, ...]:
    return kernel.kernels if isinstance(kernel, Sum) else (kernel,)


class MultiOutputGP(Gaussian):
    """p outputs with the covariance Σ_q k_q(x, z)·B_q[i, j], over the parts k_q of a `Sum`.

    The verbs take `y` and `where` of shape `(n, p)`, so each output may have its own gaps.
    Predictions are `(m, p)`, and the full covariance `(m, p, m, p)`. With one kernel and no gaps,
    `Exact` takes O(n³ + p³) time, and otherwise O(n³p³).

    Attributes:
        kernel: The covariance over the inputs.
        n_outputs: p.
        rank: The number of columns of W, in each B_q = WWᵀ + diag(κ).
        mean: The mean of the outputs. By default, a constant for each.
        noise_variance: One for each output, to which a scalar is spread, or a function of one
            point. A scalar zero makes the model noise-free.
        inference: `Exact`, `Iterative`, `Vecchia`, or `Sparse`, whose points serve every output.
        outputs: The `Coregional` kernel that holds each B_q.

    Example:
        ```python
        X = jnp.linspace(0, 5, 20)
        y = jnp.stack([jnp.sin(X), 3 * jnp.sin(X) + 10], axis=1)
        posterior = jk.condition(jk.MultiOutputGP(jk.Matern52(), 2, noise_variance=0.01), X, y)
        jk.predict(posterior, [2.5]).mean  # shape (1, 2)
        ```
    """

    kernel: Kernel
    n_outputs: int = eqx.field(static=True, repr=False)
    rank: int = eqx.field(static=True, repr=False)
    outputs: tuple[Coregional, ...]
    mean: Mean = ZeroMean()
    noise_variance: Parameter = noise_field()
    inference: Inference = Exact()

    def __init__(
        self,
        kernel: Kernel,
        n_outputs: int,
        *,
        rank: int = 1,
        mean: Mean | None = None,
        noise_variance: Any = 1.0,
        inference: Inference = Exact(),
    ):
        self.outputs = tuple(Coregional(n_outputs, rank) for _ in _parts(kernel))
        self.kernel, self.n_outputs, self.rank = kernel, int(n_outputs), int(rank)
        self.mean = ConstantMean(np.zeros(n_outputs)) if mean is None else mean
        if not callable(noise_variance):
            each = for_each_output(noise_variance, self.n_outputs, "noise_variance")
            noise_variance = each if is_traced(each) or each.any() else 0.0
        self.noise_variance, self.inference = noise_variance, inference

    @property
    def output_covariance(self) -> Float[Array, "parts p p"]:
        """Each part's B."""
        return jnp.stack([output.covariance for output in self.outputs])

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.n_outputs,)

    @property
    def _kernels(self) -> tuple[Kernel, ...]:
        return _parts(self.kernel)

    def _matrices(self, dtype: Any) -> Array:
        return self.output_covariance

    def _check_targets(
        self, X: Rows, y: Any, y_variance: Any, where: Any, given: Any = None
    ) -> Data:
        shape, y = (len(X), self.n_outputs), as_array(y, "y")
        if y.shape != shape:
            raise ValueError(
                f"y has shape {y.shape} and X has shape {X.shape}, but y needs a row for each row "
                f"of X and a column for each output: shape {shape}."
            )
        if where is not None:
            where = as_mask(where, shape)
            if not is_traced(where) and not (seen := np.any(to_host(where), axis=0)).all():
                raise ValueError(
                    f"where keeps no row of output {np.argmin(seen)}, so nothing ties it to the "
                    "others. Observe it somewhere, or drop that column."
                )
            if y_variance is not None:
                y_variance = zero_in_gaps(y_variance, where)
        y = as_targets(without_gaps(y, where), X)
        y_variance = as_known_noise(y_variance, [shape, shape[:1]], y.dtype)
        return self._with_given(Data(X, y, y_variance, where), given)

    def _fixed_noise(self, noise: Any, X: Rows) -> Any:
        return amount(noise)

    def _method(self, data: Data) -> Inference:
        alike = data.where is None and data.y_variance is None and eqx.is_array(self.noise_variance)
        alike = alike and "weight" not in data.given
        separable = alike and len(self.outputs) == 1 and not slots_of(data.X)
        return Kronecker() if separable and self.inference._is_exact else self.inference

    def _update(self, state: Any, data: Data, slots: Slots) -> Conditioned:
        if not isinstance(state, Decomposed):
            no_gaps = np.ones(data.y.shape, bool)  # so that it is laid out as the old rows were
            return super()._update(
                state, data._replace(where=no_gaps) if data.where is None else data, slots
            )
        system, old = self._system(data, slots), (state.centers, state.residual, state.noise)
        rows = map(
            jnp.concatenate, zip(old, (system.X, system.residual, system.noise), strict=True)
        )
        return system.method._condition(system.kernel, *rows)

    def _restricted(self, indices: tuple[int, ...]) -> Self:
        outputs = tuple(self.outputs[i] for i in indices)
        return replace(super()._restricted(indices), outputs=outputs)

    def _rough(self, data: Data) -> tuple[Array, Array]:
        if data.where is None:
            return super()._rough(data)
        # A gap gets its output's mean, and the deviations are stretched to keep their variance.
        y, share = less_offset(data), data.where.astype(data.y.dtype).mean(axis=0)
        mean = (y * data.where).mean(axis=0) / share
        return as_values(data.X, mean + (y - mean) * data.where / share**0.5, None)

    def _start_on(self, data: Data, scales: Scales, left_by: Unexplained) -> Self:
        model = replace(self, mean=start(self.mean, scales))
        residual = left_by(model.mean)
        variance = (residual**2).mean(axis=0)
        # The kernel has unit variance in all, and the matrices have the outputs' own.
        standard = residual / namespace(variance).where(variance > 0, variance, 1) ** 0.5
        kernel = self.kernel._start(scales._replace(y=standard, variance=1.0))
        outputs = tuple(output._like(residual, variance) for output in self.outputs)
        model = replace(model, kernel=kernel, outputs=outputs)
        return model._with_noise(scales.noise * residual.var(axis=0), scales)

"""The Gaussian process with Gaussian noise."""

import math
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxkern.gp.inference.base import Conditioned, Evidence, Inference
from jaxkern.gp.inference.exact import Exact
from jaxkern.gp.model import Data, Model
from jaxkern.host import select
from jaxkern.inputs import as_nonnegative, as_targets
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.masked import Masked
from jaxkern.means import Mean, ZeroMean, mean_values
from jaxkern.numerics.linalg.cholesky import add_diagonal
from jaxkern.parameters import Parameter, Scales, amount, hold, replace, scalar
from jaxkern.prediction import Prediction


class GP(Model):
    """y = f(x) + noise, where f is a Gaussian process.

    Attributes:
        kernel: The covariance of f.
        mean: The mean of f: any callable pytree of one point.
        noise_variance: The variance of the noise, a scalar. Zero makes the model noise-free, and
            is not trained. Known noise for each row goes to the verbs, as `y_variance`.
        inference: How to compute: `Exact`, `Iterative`, `Sparse` or `StateSpace`.

    Example:
        ```python
        gp = jk.GP(jk.Matern52(), mean=jk.ConstantMean(), noise_variance=0.1)
        jk.log_marginal_likelihood(gp, [0.0, 1.0, 2.0], [1.0, 0.5, -0.2])
        ```
    """

    kernel: Kernel
    mean: Mean = ZeroMean()
    noise_variance: Parameter = scalar(units="y2", may_be_zero=True)
    inference: Inference = Exact()

    def _check(self) -> None:
        super()._check()
        if not isinstance(self.inference, Inference):
            raise ValueError(
                f"inference is {self.inference!r}, but must be Exact(), Iterative(), "
                "Sparse(points) or StateSpace()."
            )

    def _check_data(self, X: Any, y: Any, y_variance: Any) -> Data:
        X = self.kernel.check_inputs(X)
        y = as_targets(y, X)
        if y_variance is not None:
            y_variance = as_nonnegative(y_variance, "y_variance", y.dtype)
            if y_variance.shape not in ((), (len(y),), (len(y), 1)):
                raise ValueError(
                    f"y_variance has shape {y_variance.shape} and y has shape {y.shape}, but it "
                    f"must be a scalar or have one value for each row: shape ({len(y)},)."
                )
        self.inference._check_problem(self.kernel, X, self.noise_variance, y_variance)
        return Data(X, y, y_variance)

    def _problem(self, data: Data) -> tuple[Kernel, Array, Array, Array]:
        """The arguments of an inference method."""
        X, y, y_variance, where = data
        residual = (y - mean_values(self.mean, X, y.shape)).reshape(len(y), -1)
        noise = jnp.zeros(len(y), y.dtype) + amount(self.noise_variance)
        if y_variance is not None:
            noise += y_variance.reshape(-1)
        if where is None:
            return self.kernel, X, residual, noise
        # A row that is left out is an independent zero, with a variance that gives it density 1.
        X, noise = jnp.hstack([X, where[:, None]]), jnp.where(where, noise, 0.5 / math.pi)
        return Masked(self.kernel), X, jnp.where(where[:, None], residual, 0), noise

    @property
    def _pads(self) -> bool:
        return self.inference._pads

    def _prepared(self, X: Array) -> Self:
        method = self.inference._prepare(self.kernel, X)
        if type(method) is not type(self.inference):
            raise ValueError(
                f"{type(self.inference).__name__}._prepare returned {method!r}, but must return a "
                "method of its own class."
            )
        return self if method is self.inference else replace(self, inference=hold(method))

    def _evidence(self, data: Data) -> Evidence:
        return self.inference._evidence(*self._problem(data))

    def _condition(self, data: Data) -> Conditioned:
        return self.inference._condition(*self._problem(data))

    def _leave_one_out(self, data: Data) -> Prediction:
        error, variance = self.inference._leave_one_out(*self._problem(data))
        y, variance = data.y, jnp.broadcast_to(variance[:, None], error.shape)
        return Prediction(y - error.reshape(y.shape), variance.reshape(y.shape))

    def _observe(self, latent: Prediction) -> Prediction:
        covariance = latent.covariance
        if covariance is not None:
            covariance = add_diagonal(covariance, amount(self.noise_variance))
        return Prediction(latent.mean, latent.variance + amount(self.noise_variance), covariance)

    def _sample_prior(self, key: PRNGKeyArray, X: Array, count: int, p: int) -> Array:
        return self.inference._sample_prior(key, self.kernel, X, count, p)

    def _start(self, scales: Scales) -> Self:
        model, noise = super()._start(scales), self.noise_variance
        if not eqx.is_array(noise):
            return model
        natural = scales.noise * model._residual(scales).var(axis=0).mean()
        return replace(model, noise_variance=select(natural > 0, natural, noise))

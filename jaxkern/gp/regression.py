"""The Gaussian process with Gaussian noise."""

from typing import Any, Self

import equinox as eqx
import numpy as np

from jaxkern.gp.gaussian import Gaussian
from jaxkern.gp.inference.base import Inference
from jaxkern.gp.inference.exact import Exact
from jaxkern.gp.model import Data
from jaxkern.gp.noise import as_known_noise, by_group, group_variances, noise_field
from jaxkern.host import namespace
from jaxkern.inputs import as_mask, as_targets, without_gaps
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.encoded.functionals import Rows, slots_of
from jaxkern.means import Mean, ZeroMean
from jaxkern.parameters import Parameter, Scales


class GP(Gaussian):
    """y = f(x) + noise, where f is a Gaussian process.

    Attributes:
        kernel: The covariance of f.
        mean: The mean of f: any callable pytree of one point, or a `Trend`.
        noise_variance: The variance of the noise: a scalar, a value for each group of a stack, or a
            callable pytree of one point. Zero makes the rows noise-free, and is not trained.
            Known noise for each row goes to the verbs, as `y_variance`.
        inference: How to compute: `Exact`, `Iterative`, `Sparse`, `StateSpace` or `Vecchia`.

    Example:
        ```python
        gp = jk.GP(jk.Matern52(), mean=jk.ConstantMean(), noise_variance=0.1)
        jk.log_marginal_likelihood(gp, [0.0, 1.0, 2.0], [1.0, 0.5, -0.2])
        ```
    """

    kernel: Kernel
    mean: Mean = ZeroMean()
    noise_variance: Parameter = noise_field()
    inference: Inference = Exact()

    def _check_targets(self, X: Rows, y: Any, y_variance: Any, where: Any) -> Data:
        where = None if where is None else as_mask(where, (len(X),))
        y, shapes = as_targets(without_gaps(y, where), X), [(len(X),), (len(X), 1)]
        if y_variance is not None and where is not None:
            y_variance = without_gaps(y_variance, where, "y_variance")
        return Data(X, y, as_known_noise(y_variance, shapes, y.dtype), where)

    def _fixed_noise(self, noise: Any, X: Rows) -> Any:
        noise = by_group(noise, X)
        return noise[:, None] if np.ndim(noise) else noise

    @property
    def _pads(self) -> bool:
        return self.inference._pads

    def _start_on(self, data: Data, scales: Scales) -> Self:
        model, noise = self._start(scales), self.noise_variance
        is_grouped = eqx.is_array(noise) and noise.ndim > 0
        if not is_grouped and not slots_of(data.X):
            return model._with_noise(
                scales.noise * model._residual(scales).var(axis=0).mean(), scales
            )
        # Noise is in the units of the observations, and not in those of f.
        each = group_variances(data.X, data.y.reshape(len(data.y), -1), data.where)
        least = namespace(each).where(each > 0, each, each.max()).min()
        return model._with_noise(scales.noise * (each if is_grouped else least), scales)

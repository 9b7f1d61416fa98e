"""The posterior of some parts of a sum kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkern.errors import is_traced
from jaxkern.gp.posterior import Posterior, require_posterior
from jaxkern.kernels.algebra import Sum
from jaxkern.means import Silenced, Trend, ZeroMean
from jaxkern.parameters import replace


def _as_indices(index: int | Sequence[int], count: int) -> tuple[int, ...]:
    given = np.empty(0) if is_traced(index) else np.atleast_1d(index)
    if given.ndim == 1 and given.size and given.dtype.kind in "iu":
        indices = sorted({int(i) % count for i in given.tolist() if -count <= i < count})
        if len(indices) == given.size:
            return tuple(indices)
    raise ValueError(
        f"index is {index!r}, but must be a static integer from 0 to {count - 1}, or a list of "
        f"different ones: the kernel is a sum of {count} parts."
    )


def component(
    posterior: Posterior, /, index: int | Sequence[int], *, include_mean: bool = False
) -> Posterior:
    """The posterior of one part of f = m + f₀ + f₁ + …, for a kernel k₀ + k₁ + ….

    With C the covariance of the data, part i has mean kᵢ(x, X) C⁻¹(y − m) and covariance
    kᵢ(x, z) − kᵢ(x, X) C⁻¹ kᵢ(X, z). The parts' means add up to the posterior mean less m. Their
    variances do not add up, because the data tie the parts together. Nothing is factorised again.

    Args:
        posterior: The result of `condition`, under any inference method.
        index: The position of the part in `posterior.model.kernel.kernels`, or a list of
            positions for the sum of those parts.
        include_mean: Add the model's mean m to this component. It belongs to none by default.

    Returns:
        A posterior for `predict`, `sample`, `sample_functions` and `.mean_function`.

    Example:
        ```python
        t = jnp.linspace(0, 5, 60)
        gp = jk.GP(jk.RBF(5.0) + jk.Periodic(), noise_variance=0.01)
        posterior = jk.condition(gp, t, t / 2 + jnp.sin(2 * jnp.pi * t))
        trend = jk.predict(jk.component(posterior, 0, include_mean=True), t)
        ```
    """
    require_posterior(posterior)
    model = posterior.model
    if not isinstance(model.kernel, Sum):
        raise ValueError(
            f"The posterior's kernel is a {type(model.kernel).__name__}, but component needs a "
            "Sum, k1 + k2. Write c * (k1 + k2) as c * k1 + c * k2."
        )
    parts = model.kernel.kernels
    indices = _as_indices(index, len(parts))
    if not include_mean and isinstance(model.mean, Trend):
        mean: Any = Trend(Silenced(model.mean))
    else:
        mean = model.mean if include_mean else ZeroMean()
    return replace(
        posterior,
        model=replace(model._restricted(indices), mean=mean),
        _state=posterior._state.restricted(model.kernel, indices),
        _others=(*(posterior._others or ()), *(k for i, k in enumerate(parts) if i not in indices)),
    )

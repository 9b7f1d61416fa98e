"""A model together with what it has learnt from data."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float

from jaxkern.function import KernelFunction
from jaxkern.gp.inference.base import Conditioned
from jaxkern.gp.model import Model
from jaxkern.host import to_device, to_host
from jaxkern.kernels.base import Kernel
from jaxkern.numerics.poison import unless
from jaxkern.parameters import replace
from jaxkern.usercode.pinning import Result, Traces, restored, traces_field


class Posterior(Result):
    """The result of `condition`, for `predict` and `sample`. It keeps its factorisation.

    Attributes:
        model: The model that was conditioned, in the precision of the data.
    """

    model: Model
    _state: Conditioned
    _output_shape: tuple[int, ...] = eqx.field(static=True)  # y.shape[1:]
    # For a component, the parts of the sum that it leaves out.
    _others: tuple[Kernel, ...] | None = None
    _traces: Traces | None = traces_field()

    def _pinned_at(self) -> tuple[Any, Any]:
        return (self.model, *(self._others or ())), self._state.centers

    @property
    def mean_function(self) -> KernelFunction:
        """The posterior mean of f, as a function that can be called and differentiated."""
        model, state = restored(self).model, self._state
        coefficients = unless(~state.converged, to_host(state.coefficients))
        coefficients = to_device(coefficients.reshape(-1, *self._output_shape))
        f = KernelFunction(model.kernel, state.centers, mean=model.mean)
        return replace(f, coefficients=coefficients)

    @property
    def jitter(self) -> Float[Array, ""]:
        """What was added to the Gram matrix's diagonal to factorise it; usually zero."""
        return self._state.jitter

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether conditioning succeeded: what to look at after `throw=False`."""
        return self._state.converged


def require_posterior(posterior: Any) -> None:
    """Refuse anything but a posterior."""
    if not isinstance(posterior, Posterior):
        raise ValueError(
            f"posterior is a {type(posterior).__name__}, but must be the result of "
            "condition(model, X, y)."
        )

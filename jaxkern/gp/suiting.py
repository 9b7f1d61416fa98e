"""A method that chooses how much to spend sees the regression before any program is compiled."""

from typing import Any

from jaxtyping import Array

from jaxkern.core.parameters import cast, replace
from jaxkern.gp.model import Data, M, Model
from jaxkern.inference.base import Inference
from jaxkern.inference.sites.base import Approximation
from jaxkern.inference.sites.bound import first_sites
from jaxkern.kernels.base import Kernel
from jaxkern.runtime.pinning import pinned
from jaxkern.runtime.programs import program


@program
def rough_regression(model: Model, data: Data) -> tuple[Kernel, Array, Array]:
    """A method's kernel, rows and noise, which for a likelihood is that of its first sites."""
    latents = cast(model, data.y.dtype)._latents(data)
    return latents.kernels[0], latents.X, 1 / first_sites(latents)[1][:, 0]


def method_of(model: Any) -> Any:
    """What solves the model's regression, if it is a model."""
    method = model.inference if isinstance(model, Model) else None
    return method.method if isinstance(method, Approximation) else method


def chooses(model: Any) -> bool:
    """Whether the model's method chooses how much to spend."""
    return getattr(type(method_of(model)), "_suited", Inference._suited) is not Inference._suited


def with_method(model: M, method: Inference | None) -> M:
    """The model with this in the place of `method_of`, unless it is None."""
    if method is None:
        return model
    is_inside = isinstance(model.inference, Approximation)
    return replace(
        model, inference=replace(model.inference, method=method) if is_inside else method
    )


def suited(model: M, data: Data, *, predicts: bool = False, throw: bool = True) -> M:
    """The model, with a method that spends enough for its likelihood, or for predictions too."""
    if not chooses(model):
        return model
    problem = rough_regression(pinned(model, data.X), data)
    return with_method(model, method_of(model)._suited(*problem, predicts=predicts, throw=throw))


def revised(used: Any, fitted: Any, data: Data, times: int) -> Inference | None:
    """The method for a further search, if that of the model `used` does not suit the result."""
    if not chooses(used):
        return None
    return method_of(used)._revised(*rough_regression(pinned(fitted, data.X), data), times=times)

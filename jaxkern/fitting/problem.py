"""What `fit` minimises: a loss of the trainable leaves, with the positive ones in logarithms."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.parameters import cast, constrain, map_roles


class Problem(eqx.Module):
    """A model, its checked data and what to maximise. New values compile nothing again."""

    model: Any
    X: Array
    y: Array
    y_variance: Array | None
    objective: Any
    log_prior: Any
    mask: tuple[bool, ...] = eqx.field(static=True)  # for each leaf, whether it is trained

    def trained(self, model: Any) -> Any:
        """The model with None in place of every leaf that is not trained."""
        return eqx.filter(model, jax.tree.unflatten(jax.tree.structure(self.model), self.mask))

    def raw(self, model: Any) -> Any:
        """The trained leaves of a model, unconstrained."""
        model = cast(self.trained(model), self.y.dtype)
        return map_roles(lambda leaf, role: jnp.log(leaf) if role.positive else leaf, model)

    def natural(self, raw: Any) -> Any:
        """The whole model, from its unconstrained trained leaves."""
        return eqx.combine(constrain(raw), cast(self.model, self.y.dtype))

    def loss(self, raw: Any) -> tuple[Array, Array]:
        """The negative objective, and the standard error of it where it is an estimate."""
        model, error = self.natural(raw), jnp.zeros((), self.y.dtype)
        if self.objective is None:
            value, error = model._evidence(self.X, self.y, self.y_variance).for_fitting()
        else:
            extra = {} if self.y_variance is None else {"y_variance": self.y_variance}
            value = _scalar(self.objective(model, self.X, self.y, **extra), "objective")
        if self.log_prior is not None:
            value += _scalar(self.log_prior(model), "log_prior")
        return -value.astype(self.y.dtype), error.astype(self.y.dtype)


def _scalar(value: Any, name: str) -> Array:
    if jnp.shape(value) != ():
        raise ValueError(
            f"{name} returned shape {jnp.shape(value)}, but must return a scalar. Sum it."
        )
    return jnp.asarray(value)

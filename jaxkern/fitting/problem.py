"""What `fit` minimises: a loss of the trainable leaves, with the positive ones in logarithms."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.fitting.bounds import Box
from jaxkern.gp.model import Data
from jaxkern.gp.padding import padded_data
from jaxkern.host import namespace
from jaxkern.parameters import Role, cast, map_roles, replace
from jaxkern.usercode.pinning import Traces, replaying


class Problem(eqx.Module):
    """A model, its checked data and what to maximise. New values compile nothing again."""

    model: Any
    data: Data
    traces: Traces | None  # of the user code in the model
    objective: Any
    log_prior: Any
    mask: tuple[bool, ...] = eqx.field(static=True)  # for each leaf, whether it is trained
    pads: bool = eqx.field(static=True)  # whether the loss allows `padded_data`
    boxes: tuple[Box | None, ...] = ()  # the bounds of each trained leaf, if any has them

    @property
    def dtype(self) -> np.dtype:
        """The precision of the work."""
        return self.data.y.dtype

    def trained(self, model: Any) -> Any:
        """The model with None in place of every leaf that is not trained."""
        leaves, structure = jax.tree.flatten(model)
        pairs = zip(leaves, self.mask, strict=True)
        return jax.tree.unflatten(structure, [leaf if moves else None for leaf, moves in pairs])

    def raw(self, model: Any) -> Any:
        """The trained leaves of a model, unconstrained."""
        model = cast(self.trained(model), self.dtype)
        raw = map_roles(lambda x, role: namespace(x).log(x) if role.positive else x, model)
        return self._in_boxes(lambda box, x, _: box.unfolded(x), raw)

    def natural(self, raw: Any) -> Any:
        """The inverse of `raw`: the trained leaves in natural units, and within their bounds."""
        raw = self._in_boxes(lambda box, x, _: box.folded(x), raw)
        return map_roles(lambda x, role: namespace(x).exp(x) if role.positive else x, raw)

    def snapped(self, trained: Any) -> Any:
        """The trained leaves, exactly on any bounds that they have reached."""
        return self._in_boxes(Box.snapped, trained)

    def _in_boxes(self, fn: Callable[[Box, Array, Role], Array], tree: Any) -> Any:
        boxes = iter(self.boxes)
        return map_roles(lambda x, role: fn(b, x, role) if (b := next(boxes, None)) else x, tree)

    def padded(self) -> Self:
        """The same loss, on rows that other sizes share."""
        return replace(self, data=padded_data(self.model, self.data)) if self.pads else self

    def model_at(self, raw: Any) -> Any:
        """The whole model, with these unconstrained values for its trained leaves."""
        return eqx.combine(self.natural(raw), cast(self.model, self.dtype))

    def loss(self, raw: Any) -> tuple[Array, Array]:
        """The negative objective, and the standard error of it where it is an estimate."""
        return self.resumed(raw, None)[:2]

    def resumed(self, raw: Any, hint: Any) -> tuple[Array, Array, Any]:
        """`loss`, given a hint from the evidence at other values, and its own hint."""
        model = self.model_at(raw)
        if self.objective is None:
            evidence = replaying(model, self.traces)._resumed(self.data, hint)
            (value, error), hint = evidence.for_fitting(), evidence._hint()
        else:
            value, error = self.objective(model, self.data), jnp.zeros(())
        if self.log_prior is not None:
            value += self.log_prior(model)
        return -jnp.asarray(value, self.dtype), error.astype(self.dtype), hint

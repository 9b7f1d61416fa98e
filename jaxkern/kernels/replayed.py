"""A user's own kernel class, pinned to what it computed when it was traced."""

from typing import Any

import equinox as eqx
from jaxtyping import Array

from jaxkern.kernels.base import Kernel
from jaxkern.usercode.pinning import Replay


class ReplayedKernel(Kernel, Replay):
    """`source` by its trace. Its own fast path serves for as long as it computes the same."""

    fast: bool = eqx.field(static=True, kw_only=True)

    def __call__(self, x: Array, z: Array) -> Array:  # type: ignore[override]
        return self.traces.call(self.source, x, z)

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """The source's check."""
        return self.source.check_inputs(X, name)

    def _features(self, X: Array) -> Any:
        return self.source._features(X) if self.fast else X

    def _block(self, F: Any, G: Any) -> Array:
        return self.source._block(F, G) if self.fast else super()._block(F, G)

    def _diagonal(self, F: Any) -> Array:
        return self.source._diagonal(F) if self.fast else super()._diagonal(F)

    @property
    def _smoothness(self) -> int | None:  # type: ignore[override]
        return self.source._smoothness

    @property
    def _name(self) -> str:
        return self.source._name

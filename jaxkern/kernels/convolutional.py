"""A kernel on images, which compares their patches (van der Wilk et al., 2017)."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace
from jaxkern.core.inputs import as_count, as_inputs
from jaxkern.core.parameters import Parameter, Role, Scales, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.linalg.cholesky import add_diagonal, inverse_root, jittered_cholesky
from jaxkern.runtime.loops import select
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import map_rows, on_cpu

_SAMPLE = 64  # images, from which a start takes its scales


def as_shape(value: Any, name: str) -> tuple[int, ...]:
    """A height and a width, and perhaps a number of channels."""
    if np.shape(value) not in ((2,), (3,)):
        raise ValueError(f"{name} is {value!r}, but must be (height, width), or have channels too.")
    return tuple(as_count(side, name) for side in value)


def as_images(X: Any, image_shape: tuple[int, ...], name: str) -> Float[Array, "n pixels"]:
    """Rows that are flattened images of this shape."""
    X = as_inputs(X, name)
    if X.shape[1] != np.prod(image_shape):
        raise ValueError(
            f"{name} has shape {X.shape}, but image_shape is {image_shape}, so each row must have "
            f"{np.prod(image_shape)} pixels. Flatten images with images.reshape(len(images), -1)."
        )
    return X


def pixels_of_patches(image_shape: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """For each place of a patch in the image, the columns that it covers."""
    fits = len(shape) == len(image_shape) and shape[2:] == image_shape[2:]
    if not fits or any(np.greater(shape, image_shape)):
        raise ValueError(
            f"Each patch has shape {shape}, but must fit inside image_shape, {image_shape}, and "
            "have the same channels. patches has shape (m, height, width)."
        )
    columns = np.arange(np.prod(image_shape), dtype=np.int32).reshape(image_shape)
    return np.lib.stride_tricks.sliding_window_view(columns, shape).reshape(-1, np.prod(shape))


class Convolutional(Kernel):
    """The mean of `kernel` over all pairs of two images' patches, in the span of m reference ones.

    So f(image) is the mean of one function over its patches, wherever they lie. Each image becomes
    m features, once, and every inference method can use them.

    Attributes:
        kernel: On flattened patches.
        image_shape: `(height, width)`, or `(height, width, channels)`. Rows are flattened images.
        patches: The references, of shape `(m, height, width)`, or with channels too. `fit` trains
            them, and `select_patches` picks them.

    Example:
        ```python
        images = np.random.default_rng(0).random((20, 36))
        patches = jk.select_patches(jk.RBF(), images, (6, 6), (3, 3), 8)
        K = jk.gram(jk.Convolutional(jk.RBF(), (6, 6), patches), images)
        ```
    """

    kernel: Kernel
    image_shape: tuple[int, ...] = eqx.field(
        static=True, converter=lambda shape: as_shape(shape, "image_shape")
    )
    patches: Parameter = declare(Role(units="x"))

    def _check(self) -> None:
        require_kernel(self.kernel)
        pixels_of_patches(self.image_shape, self.patches.shape[1:])

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Flattened images."""
        return as_images(X, self.image_shape, name)

    def _patches_of(self, X: Array) -> Float[Array, "patches pixels"]:
        places = pixels_of_patches(self.image_shape, self.patches.shape[1:])
        return X[:, places].reshape(-1, places.shape[1])

    def _features(self, X: Array) -> Float[Array, "n m"]:
        kernel, m = self.kernel, len(self.patches)
        G = kernel._features(self.patches.reshape(m, -1))

        def means(images: Array) -> Array:
            cross = kernel._block(G, kernel._features(self._patches_of(images)))
            return jnp.mean(cross.reshape(m, len(images), -1), axis=2).T

        # A little is added to the diagonal, so that references may meet.
        K = kernel._block(G, G)
        scale = jnp.mean(jnp.diagonal(K))
        L = jittered_cholesky(add_diagonal(K, jnp.finfo(K.dtype).eps ** (2 / 3) * scale), scale)[0]
        size = max(1, (2**18 if on_cpu() else 2**24) // (m * X.shape[1]))
        return matmul(map_rows(means, X, size), inverse_root(L))

    def _block(self, F: Array, G: Array) -> Array:
        return matmul(F, G.T)

    def _diagonal(self, F: Array) -> Array:
        return jnp.sum(F**2, axis=1)

    @property
    def _smoothness(self) -> int | None:  # type: ignore[override]
        return self.kernel._smoothness

    def _start(self, scales: Scales) -> Self:
        # Means of many patches hardly differ, so it is their differences that get the variance.
        rows = np.linspace(0, len(scales.X) - 1, min(len(scales.X), _SAMPLE)).astype(int)
        patches = self._patches_of(scales.X[rows])
        y = scales.y[rows].repeat(len(patches) // len(rows), axis=0)
        inner = scales._replace(X=patches, y=y, length=scales.length**0.25)
        spread = _spread(replace(self, kernel=self.kernel._start(inner)), scales.X[rows])
        spread = spread if namespace(scales.X) is jnp else np.asarray(spread)
        variance = scales.variance * select(spread > 0, scales.variance / spread, 1 + 0 * spread)
        return replace(self, kernel=self.kernel._start(inner._replace(variance=variance)))


@program
def _spread(kernel: Convolutional, X: Array) -> Array:
    return jnp.sum(jnp.var(kernel._features(X), axis=0))

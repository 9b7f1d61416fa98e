"""A costly loss, searched from the optimum of a cheap likeness, and with that one's curvature."""

from typing import Any

import numpy as np
from jaxtyping import Array

from jaxkern.numerics.optimise import lbfgs

_MOST = 64  # coordinates, past which their curvature is not worth its evaluations
_STEP = 0.01  # of differences: long, since a gradient may rest on an inner search


def _axes(sketch: lbfgs.Loss, x: Array) -> tuple[Any, Any]:
    """The Hessian's eigenvectors, and the square roots of its eigenvalues, or at least one."""
    if len(x) <= _MOST:
        h, slope = _STEP, sketch(x)[2]
        H = np.stack([sketch(x + h * unit)[2] - slope for unit in np.eye(len(x), dtype=x.dtype)])
        if np.isfinite(H).all():
            values, vectors = np.linalg.eigh((H + H.T) / (2 * h))
            return vectors, np.sqrt(np.maximum(abs(values), 1))
    return np.eye(len(x), dtype=x.dtype), np.ones_like(x)


def from_sketch(
    sketch: lbfgs.Loss,
    loss: lbfgs.Loss,
    starts: Array,
    steps: int,
    limits: lbfgs.Limits,
    watch: Any,
) -> lbfgs.Path:
    """`lbfgs.minimise` on the host, with the starts compared on the sketch alone."""
    rough = lbfgs.minimise(sketch, starts, steps, limits, watch)
    if np.isfinite(rough.value) and rough.x.size:
        vectors, sizes = _axes(sketch, rough.x)

        def whitened(z: Array) -> tuple[Array, Array, Array]:
            value, error, gradient = loss(rough.x + vectors @ (z / sizes))
            return value, error, gradient @ vectors / sizes

        own = lbfgs.Limits(3 * sizes, limits.retreat @ vectors * sizes)
        path = lbfgs.minimise(whitened, 0 * starts[:1], steps, own, watch)
        if np.isfinite(path.value):
            return path._replace(x=rough.x + vectors @ (path.x / sizes))
    return lbfgs.minimise(loss, starts, steps, limits, watch)

"""Draws from a kernel's prior as functions: a sum of random waves for each term of the kernel."""

from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.inputs import float_dtype
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.derived.waves import Plane, Waves
from jaxkern.numerics.uniforms import Source, repeat


def draw_paths(
    key: PRNGKeyArray, kernel: Kernel, X: Array, batch: tuple[int, ...], count: int
) -> tuple[Waves | Plane, ...]:
    """Independent draws with `count` waves a term, for inputs like X, whose values are not used.

    Each draw has frequencies of its own, so the draws' covariance is the kernel for any `count`.
    """
    terms = kernel._terms(X)

    def one(source: Source) -> tuple[Waves | Plane, ...]:
        return tuple(part._draw(source, rows.shape[1], variance) for part, rows, variance in terms)

    return repeat(one, key, batch, count, float_dtype(X))


def path_values(
    kernel: Kernel, paths: tuple[Waves | Plane, ...], X: Array, origin: Array | None
) -> Float[Array, "*batch m"]:
    """The draws at the rows of X. Phases count from one row, so an offset costs no digits."""
    rows = [term.X for term in kernel._terms(X)]
    origins = [0] * len(rows) if origin is None else [term.X for term in kernel._terms(origin)]
    values = [path(x, start) for path, x, start in zip(paths, rows, origins, strict=True)]
    return sum(values[1:], values[0])

"""The kernel interface: a function of two points, and hooks that reach many values faster."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxkern.core.arrays import is_traced
from jaxkern.core.errors import corner
from jaxkern.core.inputs import as_inputs, as_point, float_dtype
from jaxkern.core.parameters import Module, Scales, cast, replace, reset_hooks
from jaxkern.kernels.chains import Chain
from jaxkern.kernels.integrals import by_quadrature, twice_by_quadrature
from jaxkern.kernels.spectra import Frequencies, Plane, Source, Term, Waves, random_waves
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import select
from jaxkern.runtime.pinning import Replay, is_ours
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import on_rows

_FAST_PATH = ("_features", "_block", "_diagonal")
_CLOSED_FORMS = (
    "_smoothness",
    "_smoothness_along",
    "_spectrum",
    "_terms",
    "_draw",
    "_markov",
    "_coordinates",
    "_grouped_by",
    "_integrals",
    "_double_integral",
    "_without_aliases",
)


def _on_points(call: Callable[..., Array]) -> Callable[..., Array]:
    @follows_data
    @functools.wraps(call)
    def checked_call(self: "Kernel", x: Any, z: Any) -> Array:
        x, z = as_point(x, "x"), as_point(z, "z")
        if x.shape != z.shape:
            raise ValueError(f"x has shape {x.shape} and z has shape {z.shape}; they must agree.")
        x, z = self.check_inputs(x[None], "x")[0], self.check_inputs(z[None], "z")[0]
        value = jnp.asarray(call(cast(self, float_dtype(x)), x, z))
        if value.shape != ():
            raise ValueError(
                f"{type(self).__name__} returned shape {value.shape} for two points of shape "
                f"{x.shape}, but a kernel must return a scalar. Sum over the columns."
            )
        return value.astype(float_dtype(x))

    return checked_call


def _built_in(kernel: "Kernel") -> Any:
    return next(filter(is_ours, type(kernel).__mro__))


class Kernel(Module):
    """A positive semi-definite function of two points, held in a pytree of its hyperparameters.

    Kernels combine as `k1 + k2`, `k1 * k2`, `c * k` and `k ** p`. To write your own, declare its
    fields and define `__call__`; it then works wherever only a kernel's values are needed.

    Example:
        ```python
        class Cauchy(jk.Kernel):
            scale: jax.Array = jk.positive(units="x")

            def __call__(self, x, z):
                return 1 / (1 + jnp.sum(((x - z) / self.scale) ** 2))

        K = jk.gram(2.0 * Cauchy(0.5), [0.0, 1.0, 2.0])
        ```
    """

    # NumPy then leaves `np.float64(2) * kernel` to `__rmul__`.
    __array_ufunc__ = None

    # How many mean-square derivatives f has: ⌈ν⌉ − 1 for a Matérn kernel, and None for any number.
    # Where ν is traced, so is this.
    _smoothness: ClassVar[int | None] = None

    # Whether a model has put functionals or outputs in further columns, which this kernel reads.
    # Such rows differ in their units, and two sets of them may differ in their widths.
    _is_encoded: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        own = vars(cls)
        if "__call__" in own:
            cls.__call__ = _on_points(own["__call__"])  # type: ignore[method-assign]
        if inspect.isfunction(own.get("_smoothness")):
            cls._smoothness = property(own["_smoothness"])  # type: ignore[assignment]
        # A new formula must not inherit the old shortcuts, and new features need their own block.
        reset_hooks(cls, Kernel, "__call__", _FAST_PATH + _CLOSED_FORMS)
        reset_hooks(cls, Kernel, "_profile", _CLOSED_FORMS)
        reset_hooks(cls, Kernel, "_features", ("_block", "_diagonal"))
        if cls._block is Kernel._block and cls._features is not Kernel._features:
            cls._features, cls._diagonal = Kernel._features, Kernel._diagonal  # type: ignore[method-assign]

    def __check_init__(self) -> None:
        if type(self).__call__ is Kernel.__call__ and _built_in(self)._block is Kernel._block:
            raise TypeError(f"{type(self).__name__} must define __call__(self, x, z), its formula.")

    @_on_points
    def __call__(self, x: Shaped[Array, " d"], z: Shaped[Array, " d"]) -> Float[Array, ""]:
        """k(x, z) for two points of shape `(d,)`, or two scalars when d = 1."""
        # A built-in kernel may leave this to its `_block`, which a subclass's new formula resets.
        own = _built_in(self)
        return own._block(self, own._features(self, x[None]), own._features(self, z[None]))[0, 0]

    def check_inputs(self, X: Any, name: str = "X") -> Shaped[Array, "n d"]:
        """Turn what a user passed into the `(n, d)` array whose rows this kernel takes.

        The default accepts finite numbers and returns floats. A kernel on nodes or tokens
        overrides it, and may keep integers. It must accept its own result, traced too.

        Args:
            X: The user's argument.
            name: The argument's name, for error messages.
        """
        return as_inputs(X, name)

    def _features(self, X: Shaped[Array, "n d"]) -> Any:
        """The work that is done once for each point: a pytree of arrays with n rows each."""
        return X

    def _block(self, F: Any, G: Any) -> Float[Array, "n m"]:
        """k between all rows of two results of `_features`. Equals `vmap(vmap(k))`."""
        return jax.vmap(lambda x: jax.vmap(lambda z: self(x, z))(G))(F)

    def _diagonal(self, F: Any) -> Float[Array, " n"]:
        """k(x, x) for each row of a result of `_features`."""

        def one(row: Any) -> Array:
            row = jax.tree.map(lambda leaf: leaf[None], row)
            return self._block(row, row)[0, 0]

        return jax.vmap(one)(F)

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        """`source.count` random frequencies in d columns, and their amplitudes."""
        raise ValueError(
            f"The kernel holds a {self._name} where a known spectrum is needed. "
            "sample_functions takes RBF, the Matern kernels, RationalQuadratic, "
            "Periodic, SpectralMixture and Constant, with their sums, scalings, products and "
            "Columns, and also Linear and Warped outside a product. For any other, use sample."
        )

    def _terms(self, X: Array) -> list[Term]:
        """The independent terms that f is a sum of, each with the inputs that it sees."""
        return [Term(self, X, 1.0)]

    def _draw(self, source: Source, d: int, variance: Any) -> Waves | Plane:
        """A random function of d columns whose covariance is `variance` times this kernel."""
        return random_waves(source, self._spectrum(source, d), variance)

    def _markov(self) -> list[Chain]:
        """On one column, the independent processes with a finite state that f adds up."""
        raise ValueError(
            f"The kernel holds a {self._name}, but StateSpace takes only Matern12, Matern32 and "
            "Matern52, Periodic, Brownian, Constant, Linear and Polynomial, with their sums, "
            "scalings and products. For any other, use inference=Exact(), Vecchia(), Iterative() "
            "or Sparse(points)."
        )

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        """The coordinates in which rows are near or far, given a name for each column of X.

        They depend on no trained leaf. Parts that read the same one give it the same name.
        """
        return dict(zip(names, X.T, strict=True))

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        """Given an entry for each column, those in which rows that differ are independent."""
        return []

    def _integrals(self, centers: Float[Array, "n 1"], a: Array, b: Array) -> Float[Array, " n"]:
        """∫ₐᵇ k(t, cᵢ) dt for each centre, with the limits in either order."""
        return by_quadrature(self, centers, a, b)

    def _double_integral(self, first: Float[Array, " 2"], second: Float[Array, " 2"]) -> Array:
        """∫∫ k(s, t) dt ds, between two pairs of limits."""
        return twice_by_quadrature(self, first, second)

    def _smoothness_along(self, d: int) -> Any:
        """`_smoothness` along each column, with infinity for None. In NumPy, unless traced."""
        return np.zeros(d) + (np.inf if self._smoothness is None else self._smoothness)

    def _lifted(self, Z: Array) -> Array:
        """The rows that stand for f's values at plain points, such as inducing points."""
        return Z

    def _rescaled(self, X: Array, weights: Float[Array, " n"]) -> Array:
        """Of an encoded kernel, the rows that stand for these multiples of those of X."""
        raise NotImplementedError

    def _without_aliases(self, X: Array) -> Self:
        """The kernel with the lowest frequencies that give the same Gram matrix on these rows."""
        return self

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _has_fast_path(self) -> bool:
        return any(getattr(type(self), hook) is not vars(Kernel)[hook] for hook in _FAST_PATH)

    def _exercise(self, X: Array) -> None:
        """Run all the code in this kernel, as a program would on these rows."""
        self._diagonal(self._features(X))

    def _replay(self, traces: Any) -> "Kernel":
        """This kernel, if it is a user's, as it was when it was traced."""
        return ReplayedKernel(self, traces, fast=self._has_fast_path and traces.hold_for(self))

    # The operators import late, because the classes that they build are kernels themselves.
    def __add__(self, other: "Kernel") -> "Kernel":
        from jaxkern.kernels.algebra import Sum

        return Sum((self, other))

    def __radd__(self, other: Any) -> "Kernel":
        return self if isinstance(other, int) and other == 0 else self + other  # for `sum`

    def __mul__(self, other: Any) -> "Kernel":
        from jaxkern.kernels.algebra import Product, Scaled

        return Product((self, other)) if isinstance(other, Kernel) else Scaled(self, other)

    def __rmul__(self, other: Any) -> "Kernel":
        return self * other

    def __pow__(self, exponent: int) -> "Kernel":
        from jaxkern.kernels.algebra import Power

        return Power(self, exponent)


@program
def _diagonal(kernel: Kernel, X: Array) -> Array:
    return kernel._diagonal(kernel._features(X))


def with_variance(kernel: Any, scales: Scales) -> Any:
    """Rescale the field `variance`, so that the mean of k(x, x) is the one to aim for."""
    value = kernel.variance * scales.variance / on_rows(_diagonal, kernel, scales.X).mean()
    return replace(kernel, variance=select((value > 0) & (value < np.inf), value, kernel.variance))


def require_kernel(kernel: Any, name: str = "kernel") -> None:
    """Refuse anything but a kernel."""
    if not isinstance(kernel, Kernel):
        raise ValueError(
            f"{name} is {kernel!r}, but must be a kernel, such as RBF(). A number c is "
            "Constant(c), and a function is FunctionKernel(fn, params)."
        )


def per_column(value: Array, d: int, name: str) -> Float[Array, " d"]:
    """A hyperparameter that is a scalar or has one value for each column, as a vector."""
    if value.shape not in ((), (d,)):
        raise ValueError(
            f"{name} has shape {value.shape}, but the points have shape ({d},). Give a scalar, or "
            "one value for each column of X."
        )
    return jnp.broadcast_to(value, (d,))


def corners(X: Float[Array, "n d"], Z: Float[Array, "m d"], smoothness: Any) -> Any:
    """Zeros to add to a kernel that is rough where points meet. They spoil what it lacks there.

    Its first odd derivative that jumps is taken as the mean of both sides, and the next is NaN.
    """
    if smoothness is None:
        return 0
    # Any direction in which two points part moves this sum of their differences.
    weights = np.sqrt(np.arange(2, X.shape[1] + 2)).astype(X.dtype) ** np.pi
    apart = X[:, None] - Z
    u, meet = jnp.sum(apart * weights, axis=-1), jnp.all(apart == 0, -1)
    if is_traced(smoothness):  # then up to the eighth derivative
        return sum(corner(2 * s + 2, u, meet & (smoothness == s)) for s in range(4))
    return corner(2 * smoothness + 2, u, meet)


# A user's own kernel class, pinned to what it computed when it was traced.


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

"""The kernel interface: a function of two points, and hooks that reach many values faster."""

import abc
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from jaxkern.inputs import as_inputs, as_point, float_dtype
from jaxkern.parameters import Module, Scales, cast, replace

_FAST_PATH = ("_features", "_block", "_diagonal")


def _on_points(call: Callable[..., Array]) -> Callable[..., Array]:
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


class Kernel(Module):
    """A positive semi-definite function of two points, held in a pytree of its hyperparameters.

    Kernels combine as `k1 + k2`, `k1 * k2`, `c * k` and `k ** p`. To write your own, declare its
    fields and define `__call__`; it then works in every model and estimator.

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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__call__" not in vars(cls):
            return
        cls.__call__ = _on_points(vars(cls)["__call__"])  # type: ignore[method-assign]
        # A new formula must not inherit the fast path of the old one.
        for hook in _FAST_PATH:
            if hook not in vars(cls):
                setattr(cls, hook, vars(Kernel)[hook])

    @abc.abstractmethod
    def __call__(self, x: Shaped[Array, " d"], z: Shaped[Array, " d"]) -> Float[Array, ""]:
        """k(x, z) for two points of shape `(d,)`, or two scalars when d = 1."""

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

    def _with_variance(self, scales: Scales) -> Self:
        """Rescale the field `variance`, so that the mean of k(x, x) is the one to aim for."""
        given = self.variance  # type: ignore[attr-defined]
        value = given * scales.variance / jnp.mean(self._diagonal(self._features(scales.X)))
        usable = jnp.isfinite(value) & (value > 0)
        return replace(self, variance=jnp.where(usable, value, given).astype(given.dtype))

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

"""The one result type of the representer theorem."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxkern.core.arrays import is_traced, to_device, to_host
from jaxkern.core.columns import Column
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import as_floats, as_numbers, as_point, float_dtype
from jaxkern.core.parameters import Parameter, cast, checked, fixed, hold, replace
from jaxkern.core.paths import describe
from jaxkern.core.precision import matmul, safe_sqrt
from jaxkern.covariance.matrices import check_like, product
from jaxkern.kernels.base import Kernel, require_kernel
from jaxkern.kernels.integrals import quadrature
from jaxkern.kernels.reading import labelled, read_for
from jaxkern.means import Mean, ZeroMean, mean_values, require_mean
from jaxkern.observe import integrals
from jaxkern.observe.functionals import Rows, slots_of
from jaxkern.observe.kernels import check_rows
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import (
    Result,
    Traces,
    remembering,
    restored,
    schema_field,
    stored,
    traces_field,
)
from jaxkern.runtime.programs import program


class KernelFunction(Result):
    """f(x) = m(x) + Σᵢ αᵢ k(x, cᵢ).

    `f(x)` takes one point, so `jax.grad(f)` is its derivative; `evaluate` takes many. It works in
    the precision of its centres.

    Attributes:
        kernel: k.
        centers: The cᵢ, of shape `(n, d)`; `(n,)` is accepted for one column. For
            [observations](observations.md), k(x, cᵢ) is functional i of k(x, ·).
        coefficients: The αᵢ, of shape `(n,)`, or `(n, p)` for p outputs. Zero by default.
        mean: m.

    Example:
        ```python
        f = jk.KernelFunction(jk.RBF(), [0.0, 1.0], [1.0, -1.0])
        f(0.5), jax.grad(f)(0.5), f.integral(0.0, 2.0)
        ```
    """

    kernel: Kernel
    centers: Rows = fixed()
    coefficients: Parameter = None
    mean: Mean = ZeroMean()
    _traces: Traces | None = traces_field()
    _schema: Schema = schema_field()

    def __init__(
        self, kernel: Kernel, centers: Any, coefficients: Any = None, mean: Mean = ZeroMean()
    ):
        self.__dict__.update(vars(_built(kernel, centers, coefficients, mean)))

    def _check(self) -> None:
        self.__dict__.update(vars(remembering(_with_traces(self), self._schema)))

    def __repr__(self) -> str:
        kernel, mean = labelled((self.kernel, self.mean), self._schema.names)
        return describe(replace(self, kernel=kernel, mean=mean))

    def _pinned_at(self) -> tuple[Any, Any]:
        return (self.kernel, self.mean), self.centers

    def _bound(self, columns: Sequence[Column]) -> Self:
        """As a mean, it gets plain points, which must have the columns that it remembers."""
        own, given = (
            [(c.name, c.categories) for c in each] for each in (self._schema.columns or (), columns)
        )
        if own and all(name for name, _ in own + given) and own != given:
            raise ValueError(
                f"The mean is a function of the columns {list(self._schema.names)}, but X has "
                f"{[c.name for c in columns]}. Give X those, in that order and with the same "
                "categories."
            )
        return self

    @follows_data
    def __call__(self, x: Any) -> Float[Array, "*p"]:
        """f at one point of shape `(d,)`, or at a scalar when d = 1."""
        # A user's constraints are traced at each call, so a traced point is checked in the program.
        return _at(_checked(self), x if isinstance(x, jax.core.Tracer) else _point(self, x))

    @follows_data
    def integral(self, a: Any, b: Any) -> Float[Array, "*p"]:
        """∫ₐᵇ f(t) dt for one input column and scalar limits.

        RBF and Matérn kernels have closed forms. Others use quadrature, split at each centre.
        """
        a, b = (
            t if isinstance(t, jax.core.Tracer) else _limit(self, self._schema.point(t), name)
            for t, name in [(a, "a"), (b, "b")]
        )
        if self.centers.shape[1] != 1 or a.size != 1 or b.size != 1:
            raise ValueError(
                f"The centres have shape {self.centers.shape} and the limits {a.shape} and "
                f"{b.shape}, but an integral needs one column and scalar limits. For many limits, "
                "use jax.vmap."
            )
        if not jnp.issubdtype(self.centers.dtype, jnp.floating):
            raise ValueError(
                f"The centres have dtype {self.centers.dtype}, but an integral needs a kernel on "
                "real numbers, not on nodes, categories or tokens."
            )
        return _integral(_checked(self), a, b)


@follows_data
def _built(kernel: Kernel, centers: Any, coefficients: Any, mean: Mean) -> KernelFunction:
    require_kernel(kernel)
    require_mean(mean)
    (kernel, mean), centers, schema = read_for((kernel, mean), centers, "centers")
    centers = check_rows(kernel, centers, "centers")
    if coefficients is None:
        coefficients = np.zeros(len(centers))
    coefficients = as_numbers(coefficients, "coefficients")
    if coefficients.ndim not in (1, 2) or len(coefficients) != len(centers):
        raise ValueError(
            f"coefficients has shape {coefficients.shape} and centers has shape "
            f"{centers.shape}, but each centre needs one row of coefficients."
        )
    fields = {
        "kernel": kernel,
        "centers": centers,
        "mean": mean,
        "_traces": None,
        "_schema": schema,
    }
    coefficients = to_device(coefficients.astype(float_dtype(centers)))
    return hold(replace(object.__new__(KernelFunction), coefficients=coefficients, **fields))


@follows_data
def _with_traces(f: KernelFunction) -> KernelFunction:
    return stored(restored(f))


def _point(f: KernelFunction, x: Any) -> Shaped[Array, " d"]:
    x = as_point(f._schema.point(x))
    if x.shape != f.centers.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape} and the centres have shape {f.centers.shape}, but f takes one "
            f"point, of shape {f.centers.shape[1:]}. For many, use evaluate(f, X)."
        )
    X = check_like(f.kernel, to_host(x)[None], f.centers, "x", "the centres have shape")
    return to_host(X)[0]


def _limit(f: KernelFunction, t: Any, name: str) -> Array:
    dtype = float_dtype(f.centers)
    return as_floats(t, name, dtype) if is_traced(t) else as_numbers(t, name).astype(dtype)


@program
def _at(f: KernelFunction, x: Array) -> Array:
    return _evaluate(f, _point(f, x)[None])[0]


@program
def _evaluate(f: KernelFunction, X: Array) -> Array:
    f = cast(f, float_dtype(f.centers))
    values = product(f.kernel, X, f.centers, f.coefficients)
    return values + mean_values(f.mean, X, values.shape)


@program
def _integral(f: KernelFunction, a: Array, b: Array) -> Array:
    a, b = _limit(f, a, "a").reshape(()), _limit(f, b, "b").reshape(())
    f = cast(f, a.dtype)
    if slots_of(f.centers):
        return _evaluate(f, integrals(a, b))[0]
    total = matmul(f.kernel._integrals(f.centers, a, b), f.coefficients)
    if isinstance(f.mean, ZeroMean):
        return total
    return total + quadrature(lambda x: mean_values(f.mean, x[None], (1, *total.shape))[0], a, b)


@program
def _norm(f: KernelFunction) -> Array:
    f = cast(f, float_dtype(f.centers))
    values = product(f.kernel, f.centers, f.centers, f.coefficients)
    return safe_sqrt(jnp.sum(f.coefficients * values))


def _checked(f: Any) -> KernelFunction:
    if not isinstance(f, KernelFunction):
        raise ValueError(
            f"f is a {type(f).__name__}, but must be a KernelFunction, such as a solution's "
            ".value or the .mean_function of condition's result."
        )
    return restored(checked(f))


class Pointwise(eqx.Module):
    """A function that `evaluate` takes, though it is no one sum of kernels."""

    @abc.abstractmethod
    def _at_rows(self, X: Any) -> Array:
        """Its values at a user's rows."""


@follows_data
def evaluate(f: KernelFunction | Pointwise, X: Any) -> Float[Array, "n *p"]:
    """f at each row of `X`, in tiles, so that memory is linear in the rows and the centres."""
    if isinstance(f, Pointwise):
        return f._at_rows(X)
    pinned, X = _checked(f), f._schema.numbers(X)
    return _evaluate(pinned, check_like(pinned.kernel, X, f.centers, "X", "the centres have shape"))


@follows_data
def rkhs_norm(f: KernelFunction) -> Float[Array, ""]:
    """√(αᵀKα), the norm of f − m. With several outputs, their squared norms are added."""
    return _norm(_checked(f))

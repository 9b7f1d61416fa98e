"""Inference in linear time on one column, by Kalman filtering."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxkern.core.arrays import on_host, to_host
from jaxkern.core.errors import unless
from jaxkern.core.inputs import float_dtype
from jaxkern.core.precision import default_tolerance
from jaxkern.covariance.solve import count_field, tol_field
from jaxkern.inference.base import Conditioned, Evidence, Inference
from jaxkern.inference.state_space.blockwise import Blockwise
from jaxkern.inference.state_space.stepwise import Stepwise
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.chains import truncation_error
from jaxkern.runtime.programs import program


@program
def _error(kernel: Kernel, *, harmonics: int) -> Array:
    return truncation_error(kernel._markov(), harmonics)


class StateSpace(Inference):
    """Exact inference on one input column, in time and memory that are linear in the rows.

    The kernel is made of `Matern12`, `Matern32`, `Matern52`, `Periodic`, `Constant`, `Linear` and
    `Polynomial`, by sums, scalings and products. Such a process is Markov in a finite state, so a
    Kalman filter gives what `Exact` gives. Times may be unsorted and tied. A prediction costs
    O(log n) for each row, and draws and `leave_one_out` are linear too.

    Attributes:
        harmonics: How many a `Periodic` keeps. It needs about 3 + 5 / lengthscale.
        tol: The share of a `Periodic`'s variance that those may leave out, which bounds its error
            at every lag. By default 1e-6, or 1e-3 in float32. A larger error is refused, and
            gives NaN or −inf where it is traced, so `fit` stops short of it.

    Example:
        ```python
        t = jnp.linspace(0.0, 1000.0, 100_000)
        kernel = jk.Matern52(30.0) + 0.1 * jk.Matern12(2.0)
        gp = jk.GP(kernel, noise_variance=0.01, inference=jk.StateSpace())
        jk.predict(jk.condition(gp, t, jnp.sin(t / 20)), [500.0, 1010.0]).mean
        ```
    """

    harmonics: int = count_field(16, "harmonics")
    tol: float | None = tol_field()

    def _tolerance(self, X: Array) -> float:
        return self.tol or default_tolerance(float_dtype(X))

    def _check_problem(self, kernel: Kernel, X: Array, noise: Callable[[], Any]) -> None:
        if not on_host(kernel):
            return
        if (error := to_host(_error(kernel, harmonics=self.harmonics))) > self._tolerance(X):
            raise ValueError(
                f"harmonics is {self.harmonics}, which leaves out {error:.2g} of a Periodic "
                f"kernel's variance, but tol allows {self._tolerance(X):g}. Give StateSpace about "
                "3 + 5 / lengthscale harmonics, or a larger tol."
            )

    def _filter(self, kernel: Kernel, X: Array) -> tuple[Inference, Kernel, Array]:
        """The filter that suits the state, and its first arguments: NaN, past the tolerance."""
        if all(chain.is_matern for chain in kernel._markov()):
            return Stepwise(), kernel, X
        too_few = truncation_error(kernel._markov(), self.harmonics) > self._tolerance(X)
        return Blockwise(self.harmonics), kernel, unless(too_few, X)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        method, kernel, X = self._filter(kernel, X)
        return method._evidence(kernel, X, residual, noise)

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        method, kernel, X = self._filter(kernel, X)
        return method._solved(kernel, X, B, noise)

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Conditioned:
        method, kernel, X = self._filter(kernel, X)
        return method._condition(kernel, X, residual, noise)

    def _update(
        self, state: Any, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> Conditioned:
        old, new = (state.centers, state.residual, state.noise), (X, residual, noise)
        return self._condition(kernel, *map(jnp.concatenate, zip(old, new, strict=True)))

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        method, kernel, X = self._filter(kernel, X)
        return method._sample_prior(key, kernel, X, count, p)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        method, kernel, X = self._filter(kernel, X)
        return method._leave_one_out(kernel, X, residual, noise)

"""Inference in linear time on one column, by Kalman filtering."""

import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, PRNGKeyArray

from jaxkern.core.arrays import on_host, to_host
from jaxkern.core.errors import unless
from jaxkern.core.inputs import as_count, float_dtype
from jaxkern.core.parameters import modules_in, replace
from jaxkern.core.precision import default_tolerance
from jaxkern.covariance.solve import tol_field
from jaxkern.inference.base import Conditioned, Evidence, Inference, Smoother
from jaxkern.inference.state_space.blockwise import Blockwise
from jaxkern.inference.state_space.kalman import time_column
from jaxkern.inference.state_space.stepwise import Stepwise
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.chains import Chain, harmonics_of, truncated
from jaxkern.kernels.stationary import Periodic
from jaxkern.runtime.programs import program

_USUAL, _MOST = 16, 512  # harmonics of one `Periodic`
_ROOM = 1.7  # the factor by which 1 / lengthscale² may grow before more are needed


def _as_harmonics(harmonics: Any) -> int | None:
    if harmonics is not None and as_count(harmonics, "harmonics") > _MOST:
        raise ValueError(f"harmonics is {harmonics}, but at most {_MOST} are kept. Leave it out.")
    return None if harmonics is None else int(harmonics)


@program
def _concentrations(kernel: Kernel) -> list[Array]:
    return [basis.concentration for basis in harmonics_of(kernel._markov())]


def _lost(concentration: Any, kept: int) -> float:
    """The share of a `Periodic`'s variance in later harmonics. It bounds the error at any lag."""
    shares = scipy.special.ive(np.arange(kept + 1), float(concentration))
    return 1 + shares[0] - 2 * shares.sum()


def _error(chains: list[Chain]) -> Any:
    """The largest share of a truncated chain's variance that is left out."""
    lost = (sum(1 - jnp.sum(b.shares()) for b in harmonics_of([chain])) for chain in chains)
    return functools.reduce(jnp.maximum, lost)


@program
def _known_error(kernel: Kernel, *, harmonics: int | tuple[int, ...]) -> Array:
    return _error(truncated(kernel._markov(), harmonics))


def _is_seasonal(kernel: Kernel) -> bool:
    return any(isinstance(part, Periodic) for part in modules_in(kernel))


class StateSpace(Inference):
    """Exact inference on one input column, in time and memory that are linear in the rows.

    The kernel is made of `Matern12`, `Matern32`, `Matern52`, `Periodic`, `Brownian`, `Constant`,
    `Linear` and `Polynomial`, by sums, scalings and products. Such a process is Markov in a finite
    state, so a Kalman filter gives what `Exact` gives. With `Columns` it reads one column of
    several. Times may be unsorted and tied. A prediction costs O(log n) for each row, and draws and
    `leave_one_out` are linear too.

    Attributes:
        harmonics: How many a `Periodic` keeps, up to 512. It needs about 3 + 5 / lengthscale. By
            default each gets enough, and `fit` adds more as it needs them. A model that is built
            from a traced kernel gets 16.
        tol: The share of a `Periodic`'s variance that those may leave out, which bounds its error
            at every lag. By default 1e-6, or 1e-3 in float32. A larger error is refused, and
            gives NaN or −inf where it is traced.

    Example:
        ```python
        t = jnp.linspace(0.0, 1000.0, 100_000)
        kernel = jk.Matern52(30.0) + 0.1 * jk.Matern12(2.0)
        gp = jk.GP(kernel, noise_variance=0.01, inference=jk.StateSpace())
        jk.predict(jk.condition(gp, t, jnp.sin(t / 20)), [500.0, 1010.0]).mean
        ```
    """

    harmonics: int | None = eqx.field(
        static=True, default=None, kw_only=True, converter=_as_harmonics
    )
    tol: float | None = tol_field()
    # What `_sized` has chosen for each of `harmonics_of`, if any needs more than is usual.
    _chosen: tuple[int, ...] = eqx.field(static=True, default=(), init=False, repr=False)

    def _kept(self, count: int) -> tuple[int, ...]:
        """The harmonics of each of so many bases."""
        is_chosen = len(self._chosen) == count
        return self._chosen if is_chosen else (self.harmonics or _USUAL,) * count

    def _tolerance(self, X: Array) -> float:
        return self.tol or default_tolerance(float_dtype(X))

    def _sized(self, kernel: Kernel) -> Self:
        if self.harmonics or not _is_seasonal(kernel) or not on_host(kernel):
            return self
        concentrations = to_host(_concentrations(kernel))
        tol, chosen = self.tol or default_tolerance(np.float64), []
        for concentration, kept in zip(
            concentrations, now := self._kept(len(concentrations)), strict=True
        ):
            while kept < _MOST and _lost(_ROOM * concentration, kept) > tol:
                kept *= 2
            chosen.append(kept)
        return self if tuple(chosen) == now else replace(self, _chosen=tuple(chosen))

    def _check_problem(self, kernel: Kernel, X: Array, noise: Callable[[], Any]) -> None:
        if not _is_seasonal(kernel) or not on_host(kernel):
            return
        kept = self._kept(len(_concentrations(kernel)))
        if (error := to_host(_known_error(kernel, harmonics=kept))) > self._tolerance(X):
            mend = "Leave out harmonics" if max(kept) < _MOST else "Use inference=Exact()"
            raise ValueError(
                f"harmonics is {max(kept)}, which leaves out {error:.2g} of a Periodic kernel's "
                f"variance, but tol allows {self._tolerance(X):g}. {mend}, or give a larger tol."
            )

    def _filter(self, kernel: Kernel, X: Array) -> tuple[Inference, Kernel, Array]:
        """The filter that suits the state, and its first arguments: NaN, past the tolerance."""
        column, chains = time_column(kernel, X), kernel._markov()
        if all(chain.is_matern for chain in chains):
            return Stepwise(column), kernel, X
        kept = self._kept(len(harmonics_of(chains)))
        too_few = _error(truncated(chains, kept)) > self._tolerance(X)
        return Blockwise(column, kept), kernel, unless(too_few, X)

    def _signed(self, kernel: Kernel, X: Array) -> Inference | None:
        is_small = all(chain.is_matern for chain in kernel._markov())
        return Stepwise(time_column(kernel, X), signed=True) if is_small else None

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        method, kernel, X = self._filter(kernel, X)
        return method._smoother(kernel, X, noise)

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

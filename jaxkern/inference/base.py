"""What an inference method provides. A new method is one file that subclasses these.

Every method is called inside `jit`, with checked inputs and a model cast to their precision.
Targets come with the mean taken off, as `(n, p)`, and the noise as one variance for each row.
"""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from jaxkern.core.arrays import is_traced, to_host
from jaxkern.core.errors import JitterWarning, about_precision, or_impossible, unless, warn
from jaxkern.core.parameters import Module, replace, reset_hooks
from jaxkern.core.precision import matmul, safe_sqrt
from jaxkern.covariance.matrices import (
    dense,
    diagonal,
    jitter_scale,
    rows_per_tile,
    strips,
    tile_size,
)
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import jitter_cap, jittered_cholesky
from jaxkern.runtime.tiles import map_rows

AFRESH = "Call condition(posterior.model, X, y) on all the rows."
TOO_LARGE = (
    "Use fewer rows, or inference=Iterative(), which never stores the matrix, or Sparse(points), "
    "StateSpace() or Vecchia(). With those, lower rank or the number of inducing_points, "
    "or give a mesh."
)
NOT_POSITIVE = (
    "The covariance matrix does not factorise, even with a jitter of {cap:g} times the prior "
    "variance. Check that the kernel is finite and positive semi-definite on these inputs, add "
    "noise, or work in float64."
)


class Evidence(Module):
    """A log marginal likelihood. A method that iterates or estimates subclasses it."""

    value: Float[Array, ""]

    def checked(self) -> Float[Array, ""]:
        """The value for a user. It is called outside `jit`, where it may raise."""
        return self.value

    def for_fitting(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """The value, −inf where it is unusable, and the standard error of its estimate."""
        return self.value, jnp.zeros_like(self.value)

    def _is_biased(self) -> Any:
        """Whether a guard against rounding shapes it, so that its optimum is not the model's."""
        return np.False_

    def _hint(self) -> Any:
        """What an inner search has found, from which that of a similar model may start."""

    def _affine(self, factor: float, shift: Any) -> Self:
        """The evidence whose value is factor·value + shift."""
        return replace(self, value=or_impossible(factor * self.value + shift))


class AtRows(NamedTuple):
    """A `Conditioned`'s methods, with their kernel and rows given."""

    moments: Callable[[], tuple[Array, Array]]
    covariance: Callable[[], Array]
    sample: Callable[[PRNGKeyArray, int], Array]


class Conditioned(Module):
    """What a method keeps of the data. The posterior mean is Σᵢ coefficientsᵢ k(x, centersᵢ).

    The methods take the kernel, which may be one part of the sum that was conditioned on.

    Attributes:
        centers: The rows that the mean is made of.
        coefficients: Their weights, with a column for each output.
        jitter: What was added to a diagonal to factorise it: usually zero, and NaN on failure.
    """

    centers: Shaped[Array, "n d"]
    coefficients: Float[Array, "n p"]
    jitter: Float[Array, ""]

    _pads: ClassVar[bool] = False  # whether it has `_padded` and `_cropped`

    @abc.abstractmethod
    def moments(self, kernel: Kernel, X: Array) -> tuple[Float[Array, "m p"], Float[Array, " m"]]:
        """The mean and variance of f − m at each row, in memory that is linear in the rows."""

    @abc.abstractmethod
    def covariance(self, kernel: Kernel, X: Array) -> Float[Array, "m m"]:
        """The joint covariance of f at the rows."""

    def sample(self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int) -> Array:
        """Joint draws of f − m, of shape `(count, m, p)`."""
        mean, p = self.moments(kernel, X)[0], self.coefficients.shape[1]
        return mean + correlated_normals(key, self.covariance(kernel, X), kernel, X, count, p)

    def _at(self, kernel: Kernel, X: Array) -> AtRows:
        """For several results at the same rows, which a method may get from one computation."""
        return AtRows(
            lambda: self.moments(kernel, X),
            lambda: self.covariance(kernel, X),
            lambda key, count: self.sample(key, kernel, X, count),
        )

    def _weights(self) -> Float[Array, "n p"]:
        """The coefficients, if they give the mean."""
        return self.coefficients

    def _explained(self, key: PRNGKeyArray, kernel: Kernel, values: Array) -> Float[Array, "n k"]:
        """β such that f − k(·, centers) β has this covariance, given the prior's f at those."""
        raise ValueError(
            "sample_functions knows the posteriors of Exact, Iterative, Sparse, StateSpace and "
            "LatentGP, but not this inference method's. Use sample."
        )

    def restricted(self, kernel: Sum, indices: tuple[int, ...]) -> "Conditioned":
        """The state for some parts of the sum, if the methods need more than their kernel."""
        return self

    def _averaging(self, kernel: Sum, indices: tuple[int, ...]) -> Float[Array, " n"]:
        """Weights on the centres, which give the mean of these parts over the training rows."""
        if (noise := getattr(self, "noise", None)) is None:
            raise ValueError(
                "centered=True needs the training rows and their noise, which this posterior does "
                "not keep. Condition with inference=Exact(), or take the component as it is."
            )
        kept = kept_rows(kernel, self.centers, noise).astype(noise.dtype)
        return kept / kept.sum()

    def _against(self, method: "Inference", kernel: Kernel, weights: Array) -> "Conditioned":
        """A state whose mean at x is the posterior covariance of f(x) and weights·f(centers)."""
        # That is k(x, X)(I − C⁻¹K) weights, and I − C⁻¹K = C⁻¹ diag(noise).
        noise = self.noise + self.jitter  # type: ignore[attr-defined]
        method = method._signed(kernel, self.centers) if getattr(self, "signed", False) else method  # type: ignore[assignment]
        return method._condition(kernel, self.centers, (noise * weights)[:, None], noise)

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether the method reached its tolerance. A direct one only needs to factorise."""
        return ~jnp.isnan(self.jitter)

    def checked(self) -> "Conditioned":
        """The state for a user. It is called outside `jit`, where it may warn or raise."""
        if is_traced(jitter := to_host(self.jitter)):
            return self
        if math.isnan(jitter):
            raise ValueError(
                about_precision(NOT_POSITIVE.format(cap=jitter_cap(self.jitter.dtype)))
            )
        if jitter > 0:
            message = (
                f"The Gram matrix is singular in {self.jitter.dtype}, so a jitter of "
                f"{jitter:.2g} was added to its diagonal; posterior.jitter holds it. A "
                "larger noise_variance avoids that."
            )
            warn(about_precision(message), JitterWarning)
        return self

    def checked_values(self, values: Array) -> Array:
        """Variances or draws for a user. It is called outside `jit`, where it may raise."""
        return values


class Whitened(Conditioned):
    """A posterior whose covariance is k(x, z) − w(x)·w(z), for a linear map w of k(x, centers)."""

    @abc.abstractmethod
    def whiten(self, cross: Float[Array, "m n"]) -> Float[Array, "m r"]:
        """w, for each row of k(X, centers)."""

    def moments(self, kernel: Kernel, X: Array) -> tuple[Array, Array]:
        centers = kernel._features(self.centers)

        def tile(rows: Array) -> tuple[Array, Array]:
            cross = strips(kernel, rows, centers)
            mean = matmul(cross, self.coefficients)
            # A product with ones is faster than XLA's sum, which would transpose first.
            squares = self.whiten(cross) ** 2
            return mean, kernel._diagonal(rows) - matmul(squares, jnp.ones_like(squares[0]))

        # Each tile reads the whole factor, which takes hundreds of rows to repay.
        size = max(tile_size(), rows_per_tile(len(self.centers)))
        return map_rows(tile, kernel._features(X), size)

    def covariance(self, kernel: Kernel, X: Array) -> Array:
        w = self.whiten(dense(kernel, X, self.centers))
        return dense(kernel, X) - matmul(w, w.T)


class Fitted(NamedTuple):
    """A method's state, with the posterior of any `Trend` and the outcome of any search."""

    state: Conditioned
    trend: Any = None
    outcome: Any = None

    def checked(self) -> Conditioned:
        """The state for a user. It is called outside `jit`, where it may warn or raise."""
        if self.outcome is None:
            return self.state.checked()
        state, converged = self.outcome.checked(self.state), self.outcome.report.converged
        return state.checked() if is_traced(converged) or converged else state


class Smoother(NamedTuple):
    """A regression with given noise variances, at its own rows and for any targets.

    Attributes:
        solve: For columns of targets B, the posterior mean of f − m and C⁻¹B.
        variance: Computes the posterior variance of f.
        log_det: Computes log det(I + K / noise), as the evidence counts it.
    """

    solve: Callable[[Float[Array, "n k"]], tuple[Float[Array, "n k"], Float[Array, "n k"]]]
    variance: Callable[[], Float[Array, " n"]]
    log_det: Callable[[], Float[Array, ""]]


# What stands in for `_evidence` and `_condition`, or rests on how they compute.
_SHORTCUTS = ("_pads", "_is_exact", "_inducing_points", "_leave_one_out", "_smoother", "_signed")


class Inference(Module):
    """A way to compute with y = f(X) + noise. A new one defines `_evidence` and `_condition`.

    Both get `(kernel, X, residual, noise)` inside `jit`: the targets less the mean, of shape
    `(n, p)`, and one noise variance for each row.
    """

    # Whether uninformative rows, which pad a small problem, leave its answers as they are.
    _pads: ClassVar[bool] = False
    _is_exact: ClassVar[bool] = False  # whether any other exact factorisation may stand in for it
    _is_estimate: ClassVar[bool] = False  # whether its evidence and variances have random errors
    _inducing_points: ClassVar[Any] = None  # if its evidence is the variational bound on those

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Another posterior must not inherit the shortcuts of the old one.
        reset_hooks(cls, Inference, "_condition", (*_SHORTCUTS, "_update"))
        reset_hooks(cls, Inference, "_evidence", (*_SHORTCUTS, "_solved", "_products", "_sketch"))

    def _check_problem(self, kernel: Kernel, X: Array, noise: Callable[[], Any]) -> None:
        """Refuse what this method cannot do, given the model's own kernel and its points.

        It is called outside `jit`, on checked data. `noise()` gives the variances of the kept rows.
        """

    def _for_inputs(self, kernel: Kernel, X: Any) -> Self:
        """The method for a user's unchecked rows. Under `jit`, only here may they be known."""
        return self

    def _through_points(self, kernel: Kernel, d: int) -> Any:
        """The parts of a kernel on d columns that read any inducing points."""
        return kernel

    def _prepare(self, kernel: Kernel, X: Array) -> Self:
        """Work that `fit` does once, for the starting kernel: a method of the same class.

        The result serves every step, and is not trained further than this one would be. The
        fitted model keeps the method as it was given.
        """
        return self

    def _sized(self, kernel: Kernel) -> Self:
        """On the host, the method with room for these hyperparameters and nearby ones."""
        return self

    def _suited(
        self, kernel: Kernel, X: Array, noise: Array, *, predicts: bool, throw: bool
    ) -> Self:
        """Outside a program, the method with enough spent on this regression, or a refusal."""
        return self

    def _revised(self, kernel: Kernel, X: Array, noise: Array, *, times: int) -> Self | None:
        """With `_suited`: after so many earlier searches, a `_prepare` that suits a fit's result.

        None if this one does.
        """

    def _accuracy(self, kernel: Kernel, X: Array, noise: Array) -> dict[str, Any]:
        """With `_suited`: the fields of `Diagnostics` that tell whether it has spent enough."""
        raise NotImplementedError

    def _holding(self, kernel: Kernel, X: Array, noise: Array) -> Self:
        """Inside a program, the method with the work that several calls on these would share."""
        return self

    def _for_sites(self, kernel: Kernel, X: Array, noise: Array) -> "Inference":
        """The method for a likelihood's sites. Another one's smoother may only be near its own."""
        return self

    def _signed(self, kernel: Kernel, X: Array) -> "Inference | None":
        """The same method for noise of either sign, as sites have beside an outlier."""

    def _sketch(self, rows: int) -> "Inference | None":
        """A much cheaper method with the same leaves, on which `fit` may compare its starts."""

    @abc.abstractmethod
    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        """The log marginal likelihood, summed over the columns of `residual`."""

    @abc.abstractmethod
    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Conditioned:
        """The posterior of f − m."""

    def _fitted(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Fitted:
        """`_condition`, with whatever else a wrapper has found."""
        return Fitted(self._condition(kernel, X, residual, noise))

    def _solved(self, kernel: Kernel, X: Array, B: Float[Array, "n k"], noise: Array) -> Array:
        """C⁻¹B, for the C that the evidence takes the targets to have."""
        return -jax.grad(lambda B: self._evidence(kernel, X, B, noise).value)(B)

    def _products(
        self, kernel: Kernel, X: Array, B: Float[Array, "n k"], noise: Array
    ) -> tuple[Float[Array, "k k"], Float[Array, ""]] | None:
        """BᵀC⁻¹B and log det 2πC, if the method has them at once, with their derivatives."""

    def _smoother(self, kernel: Kernel, X: Array, noise: Array) -> Smoother:
        """What the sites of a likelihood ask. A method may keep one factorisation for all of it."""
        zeros = jnp.zeros_like(noise)[:, None]

        def moments(B: Array) -> tuple[Array, Array]:
            state = self._condition(kernel, X, B, noise)
            return unless(~state.converged, state.moments(kernel, X))

        def solve(B: Array) -> tuple[Array, Array]:
            mean = moments(B)[0]
            return mean, (B - mean) / noise[:, None]

        def log_det() -> Array:
            evidence = self._evidence(kernel, X, zeros, noise).value
            return -2 * evidence - jnp.sum(jnp.log(2 * math.pi * noise))

        return Smoother(solve, lambda: moments(zeros)[1], log_det)

    def _update(
        self, state: Any, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> Conditioned:
        """`_condition` on all the rows, given its `state` for the earlier ones and the new rows."""
        raise ValueError(
            "update extends the factorisation of Exact, Panel, Sparse, StateSpace or Vecchia, but "
            f"this posterior's inference method keeps none: {type(self).__name__} has no _update. "
            + AFRESH
        )

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        """Joint draws of f − m from the prior, of shape `(count, m, p)`."""
        return correlated_normals(key, dense(kernel, X), kernel, X, count, p)

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Float[Array, "n p"], Float[Array, " n"]]:
        """For each row, its error and variance when it is predicted from all the others."""
        raise ValueError(
            f"leave_one_out has a closed form for Exact, Panel, StateSpace and Vecchia, but this "
            f"model has {type(self).__name__}, which defines no _leave_one_out for its own "
            "_evidence and _condition. Use one of those, on a subset of the rows if need be."
        )


def correlated_normals(
    key: PRNGKeyArray, covariance: Array, kernel: Kernel, X: Array, count: int, p: int
) -> Float[Array, "count m p"]:
    """Centred draws. Jitter is relative to the prior, whose size sets the rounding error."""
    L, _ = jittered_cholesky(covariance, jitter_scale(diagonal(kernel, X), kernel._is_encoded))
    normals = jax.random.normal(key, (count, p, len(X)), L.dtype)
    return jnp.swapaxes(matmul(normals, L.T), 1, 2)


def with_noise(key: PRNGKeyArray, values: Float[Array, "n k"], noise: Float[Array, " n"]) -> Array:
    """Draws of f at some rows, as they would be observed with these noise variances."""
    return values + safe_sqrt(noise)[:, None] * jax.random.normal(key, values.shape, values.dtype)


def uninformative_noise(variance: Array) -> Array:
    """A noise variance at which a row with this variance changes no digit of any result."""
    variance = jax.lax.stop_gradient(variance)
    return jnp.where(variance > 0, variance, 1) * jnp.finfo(variance.dtype).eps ** -1.5


def is_informative(variance: Array, noise: Array) -> Bool[Array, " n"]:
    """Whether each row says anything: one that a model leaves out has a `uninformative_noise`."""
    return noise * jnp.finfo(noise.dtype).eps < variance


def kept_rows(kernel: Kernel, X: Array, noise: Array) -> Bool[Array, " n"]:
    """Those that a model has not left out, even if f has no variance there."""
    return is_informative(diagonal(kernel, X) + jnp.abs(noise).min(), jnp.abs(noise))

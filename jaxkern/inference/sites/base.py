"""What `Variational` and `Laplace` share: their problem, how their searches end, and sites.

Each row's likelihood is stood in for by a *site*: a pseudo-observation of f with a Gaussian noise
of its own. Any method solves that regression, and its marginals say what the sites should be.
"""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import gmres
from jaxtyping import Array, Float, Shaped

from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.parameters import Module, replace
from jaxkern.inference.base import Evidence, Fitted, Inference
from jaxkern.inference.exact import Exact
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.runtime import status
from jaxkern.runtime.status import Report

T = TypeVar("T")


class Seen(NamedTuple):
    """What a likelihood's hooks get of each row: a y that it allows, and the keys that it reads."""

    y: Array
    given: dict[str, Array]

    def each(self, hook: Callable[..., Array], *rows: Array) -> Array:
        """`hook(y, *rows, **given)` in each row."""
        return jax.vmap(hook)(self.y, *rows, **self.given)


class Latents(NamedTuple):
    """k independent latent functions, and what is seen of them.

    Attributes:
        kernels: One that they share, or one for each.
        X: The rows, as the kernels read them.
        mean: The prior mean at each, with any offset.
        likelihood: How y depends on f.
        y: What is seen in each row.
        weight: How many times each row counts: zero in a gap, and more than one in a batch.
        H: The basis of a `Trend`, or None.
    """

    kernels: tuple[Kernel, ...]
    X: Shaped[Array, "n d"]
    mean: Float[Array, "n k"]
    likelihood: Any
    y: Seen
    weight: Float[Array, " n"]
    H: Float[Array, "n q"] | None = None

    @property
    def seen(self) -> tuple[Any, Seen, Array]:
        """The likelihood, y and the weights."""
        return self.likelihood, self.y, self.weight


class Limits(NamedTuple):
    """The settings of a `LatentGP`'s search."""

    tol: float | None
    max_steps: int
    throw: bool


class Outcome(eqx.Module):
    """How a search ended, with what to say for each way of failing."""

    report: Report
    messages: tuple[tuple[int, str], ...] = eqx.field(static=True)
    throw: bool = eqx.field(static=True)

    def unless(self, failed: Array, code: int) -> Self:
        """The outcome of a search that has converged, but to something that cannot be used."""
        found = jnp.where(self.report.converged & failed, code, self.report.status)
        return replace(self, report=replace(self.report, status=found))

    def checked(self, result: T) -> T:
        """`result`, or an error. Call it outside the program."""
        if not self.throw:
            return result
        detail = "After {steps} steps the residual is {residual:.3g}."
        return self.report.unless_failed(result, dict(self.messages), detail)

    def evidence(self, value: Array, standard_error: Any = 0, hint: Any = None) -> "Searched":
        """The evidence with this value, or −inf if the search or the value has failed."""
        outcome = self.unless(~jnp.isfinite(value), status.NON_FINITE)
        value, hint = unless(~outcome.report.converged, (value, jax.lax.stop_gradient(hint)))
        return Searched(
            or_impossible(value), jnp.asarray(standard_error, value.dtype), outcome, hint
        )

    def spoiling(self, fitted: Fitted) -> Fitted:
        """The posterior, marked as a failure if the search is one."""
        jitter = unless(~self.report.converged, fitted.state.jitter)
        return fitted._replace(state=replace(fitted.state, jitter=jitter), outcome=self)


class Searched(Evidence):
    """An approximate log marginal likelihood: −inf unless its search has converged."""

    standard_error: Float[Array, ""]
    outcome: Outcome
    sites: Any  # from which the search for a similar model may start

    def checked(self) -> Array:
        return self.outcome.checked(self.value)

    def for_fitting(self) -> tuple[Array, Array]:
        return self.value, self.standard_error

    def _hint(self) -> Any:
        return self.sites


class Approximation(Module):
    """A way to compute with y ~ p(y | f(X)). Its hooks are called inside `jit`, but for checks."""

    method: Inference = Exact()

    _inducing_points: ClassVar[Any] = None  # as a method's

    def _check(self) -> None:
        if not isinstance(self.method, Inference):
            raise ValueError(
                f"method is {self.method!r}, but must be that of a GP, such as Exact() or "
                "StateSpace(). Inducing points go to Variational(points) or Sparse(points)."
            )

    @property
    def _regression(self) -> Inference:
        """The method that solves the regression on sites."""
        return self.method

    def _sized(self, kernel: Kernel) -> Self:
        method = self.method._sized(kernel)
        return self if method is self.method else replace(self, method=method)

    @abc.abstractmethod
    def _check_likelihood(self, likelihood: Likelihood, has_trend: bool) -> None:
        """Refuse a kind of model that this cannot serve."""

    def _check_problem(self, kernel: Kernel, X: Array, likelihood: Likelihood, y: Seen) -> None:
        """Refuse checked data, given a kernel of the model's own and its points."""
        self._regression._check_problem(kernel, X, lambda: 1.0)

    def _first_hint(self, likelihood: Likelihood, y: Array) -> Any:
        """Something like an evidence's `_hint`, that says nothing. None if there will be none."""

    def _sketch(self, likelihood: Likelihood, rows: int) -> tuple["Approximation", int] | None:
        """One with the same leaves, and how many rows are enough for `fit` to compare starts on."""

    @abc.abstractmethod
    def _evidence(self, latents: Latents, limits: Limits, hint: Any) -> Searched:
        """The approximation of the log marginal likelihood."""

    @abc.abstractmethod
    def _condition(self, latents: Latents, limits: Limits) -> Fitted:
        """The posterior of f − m. For several latent functions, it takes an `Outputs` kernel."""

    @abc.abstractmethod
    def _leave_one_out(self, latents: Latents, limits: Limits) -> tuple[Array, Array]:
        """The mean and variance of f in each row, without that row's own site."""


@eqx.filter_custom_jvp
def following(problem: Any, sites: Array, found: T, converged: Array) -> tuple[Array, T]:
    """The best sites, with the derivative that keeps the bound's natural gradient at zero.

    A site is exp(a·t − ½λt²), where t is f less a fixed centre, and `sites` stacks a and λ.
    `problem.step(sites)` gives that gradient and what the sites imply, which is like `found`.
    That has the `variance` of each t, and `problem.offsets(found)` gives their means.
    """
    return sites, found


@following.def_jvp
def _following_jvp(primals: Any, tangents: Any) -> Any:
    problem, (sites, found), converged = primals[0], following(*primals), primals[3]
    # The equations are solved in each row's own units.
    std, t = jax.lax.stop_gradient((jnp.sqrt(found.variance), problem.offsets(found)))
    std = jnp.where(std > 0, std, 1)

    def plain(z: Array) -> Array:
        return jnp.stack([z[0] / std + t * z[1] / std**2, z[1] / std**2])

    def standard(change: Array) -> Array:
        return jnp.stack([(change[0] - t * change[1]) * std, change[1] * std**2])

    with jax.default_matmul_precision("highest"):
        direct = eqx.filter_jvp(lambda problem: problem.step(sites), (problem,), (tangents[0],))[1]
        direct = jax.tree.map(
            lambda x, dx: jnp.zeros_like(x) if dx is None else dx, (sites, found), direct
        )
        linear = jax.linearize(lambda sites: problem.step(sites), sites)[1]
        z = jax.lax.custom_linear_solve(
            lambda z: -standard(linear(plain(z))[0]), standard(direct[0]), _solve, _solve
        )
        change = plain(z), jax.tree.map(jnp.add, direct[1], linear(plain(z))[1])
    return (sites, found), unless(~converged, change)


def _solve(product: Any, right: Array) -> Array:
    """The solution by GMRES, or NaN unless its true residual is small."""
    size, tol = jnp.linalg.norm(right), float(jnp.finfo(right.dtype).eps) ** (2 / 3)
    right = right / jnp.where(size > 0, size, 1)
    restart = min(60, max(10, 2**22 // right.size))
    z = gmres(product, right, tol=tol, restart=restart, maxiter=10, solve_method="incremental")[0]
    return jnp.where(jnp.linalg.norm(product(z) - right) <= tol**0.5, z * size, jnp.nan)

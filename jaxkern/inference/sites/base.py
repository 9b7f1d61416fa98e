"""What a method for `LatentGP` provides."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray, Shaped

from jaxkern.core.parameters import Module
from jaxkern.inference.base import Conditioned, Evidence
from jaxkern.inference.exact import Exact
from jaxkern.kernels.base import Kernel
from jaxkern.likelihoods.base import Likelihood
from jaxkern.runtime import status
from jaxkern.runtime.status import Report

T = TypeVar("T")


class Latents(NamedTuple):
    """k independent latent functions, and what is seen of them.

    Attributes:
        kernels: One that they share, or one for each.
        X: The rows, as the kernels read them.
        mean: The prior mean at each.
        likelihood: How y depends on f.
        y: A value that the likelihood allows, in every row.
        weight: How many times each row counts: zero in a gap, and more than one in a batch.
    """

    kernels: tuple[Kernel, ...]
    X: Shaped[Array, "n d"]
    mean: Float[Array, "n k"]
    likelihood: Any
    y: Any
    weight: Float[Array, " n"]


class Limits(NamedTuple):
    """The settings of a `LatentGP`'s search."""

    tol: float | None
    max_steps: int
    throw: bool


def unless_failed(result: T, report: Report, failed: str, lost: str, measure: str) -> T:
    """`result`, or an error. An infeasible problem is one that its precision cannot hold."""
    messages = {status.INFEASIBLE: lost, status.NON_FINITE: failed, status.OUT_OF_STEPS: failed}
    detail = f"After {{steps}} steps {measure} is {{residual:.3g}}."
    return report.unless_failed(result, messages, detail)


class Searched(Evidence):
    """An approximate log marginal likelihood: −inf unless its search has converged."""

    report: Report
    throw: bool = eqx.field(static=True)
    check: Callable[[Array, Report], Array] = eqx.field(static=True)
    sites: Any = None  # from which the search for a similar model may start

    def checked(self) -> Array:
        return self.check(self.value, self.report) if self.throw else self.value

    def _hint(self) -> Any:
        return self.sites


class Approximation(Module):
    """A way to compute with y ~ p(y | f(X)). Its hooks are called inside `jit`, but for checks."""

    def _check_likelihood(self, likelihood: Likelihood) -> None:
        """Refuse a kind of likelihood that this method cannot serve."""

    def _check_problem(self, kernel: Kernel, X: Array, likelihood: Likelihood, y: Array) -> None:
        """Refuse checked data, given a kernel of the model's own and its points."""

    def _first_hint(self, likelihood: Likelihood, y: Array) -> Any:
        """Something like an evidence's `_hint`, that says nothing. None if there will be none."""

    def _sketched_rows(self, rows: int) -> int | None:
        """How many of the rows are enough for `fit` to compare its starts on. None for all."""

    def _review(self, likelihood: Likelihood, marginals: Callable[[], tuple]) -> None:
        """On the host, warn of a poor posterior. `marginals()` gives y, and f's moments there."""

    @abc.abstractmethod
    def _evidence(self, latents: Latents, limits: Limits, hint: Any) -> Searched:
        """The approximation of the log marginal likelihood."""

    @abc.abstractmethod
    def _condition(self, latents: Latents, limits: Limits) -> Conditioned:
        """The posterior of f − m. For several latent functions, it takes an `Outputs` kernel."""

    @abc.abstractmethod
    def _leave_one_out(self, latents: Latents, limits: Limits) -> tuple[Array, Array]:
        """The mean and variance of f in each row, without that row's own factor."""

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        """Joint draws of f − m from the prior, of shape `(count, m, p)`."""
        return Exact()._sample_prior(key, kernel, X, count, p)

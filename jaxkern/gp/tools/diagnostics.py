"""How accurate a result of `Iterative` is."""

from typing import Any

from jaxtyping import Array, Bool, Float, Int

from jaxkern.gp.inference.iterative.method import Iterative
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.verbs import check_problem, evidence
from jaxkern.parameters import Module


class Diagnostics(Module):
    """How accurate a result of `Iterative` is.

    Attributes:
        converged: Whether every solve reached its tolerance.
        residual: The largest relative residual ‖b − Ca‖ / ‖b‖, from a fresh product with C.
        steps: The number of conjugate-gradient steps.
        value: The estimate that `log_marginal_likelihood` returns; None for a posterior.
        standard_error: That of the estimate, from the spread of its probes; None for a posterior.
    """

    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    value: Float[Array, ""] | None = None
    standard_error: Float[Array, ""] | None = None


def diagnose(
    gp_or_posterior: Any,
    /,
    X: Any = None,
    y: Any = None,
    *,
    y_variance: Any = None,
    where: Any = None,
) -> Diagnostics:
    """The accuracy of a likelihood or a posterior under `Iterative`. A failed solve does not raise.

    `diagnose(gp, X, y)` computes the log marginal likelihood, with its standard error.
    `diagnose(posterior)` reports on the solve that `condition` made.

    Example:
        ```python
        X = jnp.linspace(0, 10, 300)
        gp = jk.GP(jk.Matern32(), noise_variance=0.01, inference=jk.Iterative(rank=50))
        found = jk.diagnose(gp, X, jnp.sin(X))
        found.value, found.standard_error, found.residual, found.converged
        ```
    """
    source, is_posterior = gp_or_posterior, isinstance(gp_or_posterior, Posterior)
    method = getattr(source.model if is_posterior else source, "inference", source)
    if method is source or not isinstance(method, Iterative):
        raise ValueError(
            f"diagnose needs a GP with inference=Iterative(), or its posterior, but got "
            f"{type(method).__name__}. No other method estimates its results."
        )
    if (X is None, y is None) != (is_posterior, is_posterior):
        raise ValueError(
            "diagnose takes a model with both X and y, or a posterior with neither: "
            "diagnose(gp, X, y) or diagnose(posterior)."
        )
    if is_posterior:
        report = source._state.report
        return Diagnostics(report.converged, report.residual, report.steps)
    found = evidence(*check_problem(source, X, y, y_variance, where))
    report = found.report
    return Diagnostics(
        report.converged, report.residual, report.steps, found.value, found.standard_error
    )

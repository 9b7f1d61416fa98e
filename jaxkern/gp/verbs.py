"""The verbs, which are the same for every model and inference method."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import is_traced
from jaxkern.core.errors import about_precision
from jaxkern.core.inputs import as_count, concrete, float_dtype, require_key
from jaxkern.core.parameters import cast, checked, replace
from jaxkern.covariance.matrices import conformed
from jaxkern.gp.model import Data, Model, prior_at, sized
from jaxkern.gp.posterior import Posterior, cropped_rows, padded_data, padded_queries, warn_of_prior
from jaxkern.gp.reading import Arrays, groups_with_noise, read_data, read_inputs, read_targets
from jaxkern.gp.suiting import suited
from jaxkern.inference.base import NOT_POSITIVE, TOO_LARGE, AtRows, Evidence, Fitted
from jaxkern.likelihoods.given import Given, as_dict
from jaxkern.linalg.cholesky import jitter_cap
from jaxkern.observe.functionals import Rows, slots_of
from jaxkern.prediction import Prediction, shaped
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import pinned, remembering, restored, stored
from jaxkern.runtime.programs import program

_TOO_MANY = "Ask for the joint distribution at fewer rows, or draw with sample_functions."


def require_model(gp: Any) -> None:
    """Refuse anything but a model."""
    if not isinstance(gp, Model):
        raise ValueError(
            f"The first argument is a {type(gp).__name__}, but must be a model, such as a GP. "
            "Wrap a kernel as GP(kernel); of a fit or a posterior, take .model."
        )


def check_problem(
    gp: Any, X: Any, y: Any, y_variance: Any, where: Any, given: Any = None
) -> tuple[Model, Data]:
    """A user's model and data, checked and pinned for a program."""
    require_model(gp)
    return checked_problem(*read_data(gp, Arrays(X, y, y_variance, where, given))[:2])


def checked_problem(gp: Model, arrays: Arrays) -> tuple[Model, Data]:
    """`check_problem`, once the tables have been read."""
    gp = checked(gp)
    data = gp._check_targets(
        gp._check_rows(arrays.X), arrays.y, arrays.y_variance, arrays.where, arrays.given
    )
    gp = sized(pinned(gp, data.X))
    gp._check_problem(data)
    return gp, data


def check_queries(source: Any, X: Any) -> tuple[Any, Array]:
    """A user's model or posterior and the rows to ask it about, checked for a jitted core."""
    if isinstance(source, Posterior):
        X = source.model._check_rows(source._schema.numbers(X))
        return restored(source), conformed(X, source._inputs, "X", "the training inputs")
    if not isinstance(source, Model):
        raise ValueError(
            f"Got a {type(source).__name__} where a model or a posterior is needed. Use "
            "infer(model, X, y), or after a fit condition(result.model, X, y)."
        )
    source, X, _ = read_inputs(source, X)
    source, X = checked(source), source._check_rows(X)
    return sized(pinned(source, X)), X


class Known(NamedTuple):
    """What is known of new observations."""

    y_variance: Array | None = None
    given: Given = {}


def check_new(
    source: Model | Posterior, table: Any, X: Rows, noisy: bool, y_variance: Any, given: Any
) -> Known:
    """What a user knows of observations at the rows of a table, which X holds as checked."""
    if not noisy:
        for name, value in (("y_variance", y_variance), ("given", as_dict(given) or None)):
            if value is not None:
                raise ValueError(f"{name} describes new observations, so it needs noisy=True.")
        return Known()
    model = source.model if isinstance(source, Posterior) else source
    groups_with_noise(model, table)
    rows = read_targets(model._schema, Arrays(table, None, y_variance, None, given))
    noise = model._check_new_noise(X, rows.y_variance)
    return Known(noise, model._check_given(X, rows.given, None, is_new=True))


def _checked_values(source: Model | Posterior, values: Array) -> Array:
    return source._state.checked_values(values) if isinstance(source, Posterior) else values


def _has_nan(values: Array) -> bool:
    return not is_traced(values) and bool(np.isnan(concrete(values)).any())  # type: ignore[arg-type]


@program(mend=TOO_LARGE)
def evidence(gp: Model, data: Data) -> Evidence:
    """The log marginal likelihood of checked arguments, with its method's diagnostics."""
    return cast(gp, data.y.dtype)._evidence(data)


@follows_data
def log_marginal_likelihood(
    gp: Model, /, X: Any, y: Any, *, y_variance: Any = None, where: Any = None, given: Any = None
) -> Float[Array, ""]:
    """log p(y | X): the total over rows and outputs, not a mean for each point.

    For a `GP` it is −½ rᵀC⁻¹r − ½ log det C − (n/2) log 2π, with r = y − m(X) and C the Gram
    matrix plus the noise. No jitter is ever added: where C does not factorise, the result is
    `-inf` and its gradient is NaN.

    Args:
        gp: The model.
        X: Inputs of shape `(n, d)`, `(n,)` for one column, or from `jaxkern.observe`.
        y: Targets of shape `(n,)`, or `(n, p)` for p outputs that share the model.
        y_variance: The known noise variance of each row, which is added to the model's.
        where: Booleans of shape `(n,)`. The result is that of dropping the other rows, whose y may
            be NaN. It may be traced, so that folds share one program under `vmap`.
        given: A dict of data with a row each, or one number for all. Every model takes `offset`,
            which is added to f, and `weight`, how many times the row counts. A likelihood may
            read more, such as `trials`, `exposure` or `censored`.

    Example:
        ```python
        gp = jk.GP(jk.RBF(), noise_variance=0.1)
        gradient = jax.grad(jk.log_marginal_likelihood)(gp, [0.0, 1.0], [0.3, -0.2])
        gradient.kernel.lengthscale
        ```
    """
    gp, data = check_problem(gp, X, y, y_variance, where, given)
    return evidence(suited(gp, data), padded_data(gp, data)).checked()


@program(mend=TOO_LARGE)
def _fitted(gp: Model, data: Data) -> tuple[Model, Fitted]:
    gp = cast(gp, data.y.dtype)
    return gp, gp._condition(data)


def _as_posterior(gp: Model, fitted: Fitted, data: Data) -> Posterior:
    shape = gp._shape or data.y.shape[1:]
    return Posterior(gp, fitted.state, shape, _slots=slots_of(data.X), _trend=fitted.trend)


def conditioned(gp: Model, data: Data) -> Posterior:
    """The posterior of checked arguments, whether or not its method has succeeded."""
    gp, fitted = _fitted(gp, data)
    return _as_posterior(gp, fitted, data)


@follows_data
def condition(
    gp: Model, /, X: Any, y: Any, *, y_variance: Any = None, where: Any = None, given: Any = None
) -> Posterior:
    """The posterior given the data, with the hyperparameters and the mean held as they are.

    The arguments are those of `log_marginal_likelihood`. A Gram matrix that does not factorise
    gets the least jitter that mends it, up to 1e-6 of the prior's mean variance (1e-2 in float32).
    `posterior.jitter` holds the amount, and outside `jit` a `JitterWarning` reports it.

    Example:
        ```python
        posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.1), [0.0, 1.0], [0.3, -0.2])
        lower, upper = jk.predict(posterior, [0.5, 2.0]).interval(0.95)
        ```
    """
    require_model(gp)
    gp, arrays, schema = read_data(gp, Arrays(X, y, y_variance, where, given))
    gp, data = checked_problem(gp, arrays)
    padded = padded_data(gp, data)
    gp, fitted = _fitted(suited(gp, data, predicts=True), padded)
    if padded is not data:
        fitted = fitted._replace(state=fitted.state._cropped(len(data.X)))
    posterior = replace(_as_posterior(gp, fitted, data), _state=fitted.checked())
    return remembering(stored(posterior), schema.having(rows=data.rows))


def _at(source: Model | Posterior, X: Rows) -> tuple[Model, AtRows]:
    """The model of a prior or a posterior, and the distribution of f at the rows."""
    if isinstance(source, Posterior):
        return source.model, source._at(X)
    model = cast(source, float_dtype(X))
    return model, prior_at(model, X)


@program(mend=_TOO_MANY)
def _predict(
    source: Model | Posterior, X: Rows, known: Known, *, noisy: bool, full_covariance: bool
) -> Prediction:
    def one(source: Model | Posterior) -> Prediction:
        model, f = _at(source, X)
        latent = shaped(*f.moments(), f.covariance() if full_covariance else None)
        return model._observe(latent, X, *known) if noisy else latent

    return source._predicted(one) if isinstance(source, Posterior) else one(source)


@follows_data
def predict(
    gp_or_posterior: Model | Posterior,
    /,
    X: Any,
    *,
    noisy: bool = False,
    full_covariance: bool = False,
    y_variance: Any = None,
    given: Any = None,
) -> Prediction:
    """The distribution of f at the rows of `X`, under a posterior or a model's prior.

    Args:
        gp_or_posterior: The result of `condition`, or a model.
        X: The rows to predict. Memory is linear in their number.
        noisy: Describe a new observation rather than f. For a `GP` that adds `noise_variance`.
        full_covariance: Also compute `.covariance`, the joint covariance of the rows.
        y_variance: With `noisy=True`, the known noise variance of each new row, which is added too.
        given: With `noisy=True`, the data of each new row, such as its `trials` or `offset`.
    """
    warn_of_prior(gp_or_posterior)
    table, (source, X) = X, check_queries(gp_or_posterior, X)
    known = check_new(source, table, X, noisy, y_variance, given)
    options = {"noisy": bool(noisy), "full_covariance": bool(full_covariance)}
    arguments = (source, X, known) if full_covariance else padded_queries(source, X, known)
    prediction = cropped_rows(_predict(*arguments, **options), len(X))
    if prediction._known is not prediction:
        return prediction
    variance = _checked_values(source, prediction.variance)
    return replace(prediction, variance=variance)._named_as(source)


@program(mend=_TOO_MANY, reversible=False)
def _sample(key: PRNGKeyArray, source: Model | Posterior, X: Array, *, count: int) -> Array:
    return _at(source, X)[1].sample(key, count)


@follows_data
def sample(
    key: PRNGKeyArray, /, gp_or_posterior: Model | Posterior, X: Any, num_samples: int
) -> Float[Array, "num_samples m *p"]:
    """Joint draws of f, without noise, at the rows of `X`.

    A singular covariance gets jitter as in `condition`, relative to the prior's variance.

    Example:
        ```python
        draws = jk.sample(jax.random.key(0), jk.GP(jk.RBF()), jnp.linspace(0, 5, 50), 3)
        ```
    """
    require_key(key)
    draws = _sample(
        key, *check_queries(gp_or_posterior, X), count=as_count(num_samples, "num_samples")
    )
    draws = _checked_values(gp_or_posterior, draws)
    if _has_nan(draws):
        message = NOT_POSITIVE.format(cap=jitter_cap(draws.dtype))
        raise ValueError(about_precision(f"{message} With Iterative, raise max_steps or rank."))
    return draws


@program(mend=TOO_LARGE)
def _leave_one_out(gp: Model, data: Data) -> Prediction:
    gp = cast(gp, data.y.dtype)
    prediction = gp._leave_one_out(data)
    if data.where is None:
        return prediction
    known = Known(data.y_variance, data.given)
    new = _predict(conditioned(gp, data), data.X, known, noisy=True, full_covariance=False)
    return prediction._map_rows(lambda kept, gap: jnp.where(data.where.T, kept.T, gap.T).T, new)


@follows_data
def leave_one_out(
    gp: Model, /, X: Any, y: Any, *, y_variance: Any = None, where: Any = None, given: Any = None
) -> Prediction:
    """The distribution of each observation given all the others, noise included, in closed form.

    The arguments are those of `log_marginal_likelihood`, and as there no jitter is added. Rows that
    `where` leaves out are predicted from all the rows that it keeps. A row that alone determines
    a term of a `Trend` has a NaN mean and an infinite variance. A row goes with all its `weight`.

    Example:
        ```python
        X, y = [0.0, 1.0, 2.0], [0.3, -0.2, 0.1]
        score = jk.leave_one_out(jk.GP(jk.RBF()), X, y).log_density(y).sum()
        ```
    """
    gp, data = check_problem(gp, X, y, y_variance, where, given)
    prediction = _leave_one_out(suited(gp, data, predicts=True), data)
    if _has_nan(variance := getattr(prediction, "latent", prediction).variance):
        raise ValueError(
            about_precision(
                f"The Gram matrix is singular in {variance.dtype}, so the leave-one-out "
                "variances are lost in rounding. Use a larger noise_variance. For a LatentGP, "
                "condition gives the cause."
            )
        )
    return prediction._named_as(gp) if gp._schema.outputs else prediction

"""What can be done with a posterior beyond predicting: its parts, further rows, its accuracy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.inputs import as_array, without_gaps
from jaxkern.core.parameters import Module, replace
from jaxkern.covariance.matrices import conformed
from jaxkern.gp.mixture import Mixture, refuse_mixture
from jaxkern.gp.model import Data, rows_each, unviewed, view
from jaxkern.gp.posterior import Posterior, require_posterior
from jaxkern.gp.reading import Arrays, groups_with_noise, read_targets
from jaxkern.gp.regression import Gaussian
from jaxkern.gp.suiting import chooses, method_of, rough_regression, suited, with_method
from jaxkern.gp.verbs import check_problem, evidence
from jaxkern.inference.base import AFRESH, TOO_LARGE, Conditioned
from jaxkern.inference.centred import Centred
from jaxkern.inference.exact import Factorised
from jaxkern.inference.iterative.method import Iterative
from jaxkern.inference.panel.method import Panel
from jaxkern.kernels.algebra import Sum
from jaxkern.kernels.base import Kernel
from jaxkern.means import Silenced, Trend, ZeroMean
from jaxkern.observe.functionals import Slots, joined, points_of, slots_of
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import int32
from jaxkern.runtime.pinning import restored, unpinned
from jaxkern.runtime.programs import program


def _as_indices(index: int | Sequence[int], count: int) -> tuple[int, ...]:
    given = np.empty(0) if is_traced(index) else np.atleast_1d(index)
    if given.ndim == 1 and given.size and given.dtype.kind in "iu":
        indices = sorted({int(i) % count for i in given.tolist() if -count <= i < count})
        if len(indices) == given.size:
            return tuple(indices)
    raise ValueError(
        f"index is {index!r}, but must be a static integer from 0 to {count - 1}, or a list of "
        f"different ones: the kernel is a sum of {count} parts."
    )


@program(mend=TOO_LARGE)
def _centred(posterior: Posterior, *, indices: tuple[int, ...], include_mean: bool) -> Centred:
    model = posterior.model
    part, method = model._restricted(indices).kernel, method_of(model) if include_mean else None
    return Centred.of(posterior._state, model.kernel, part, indices, method)  # type: ignore[arg-type]


def _require_centrable(posterior: Posterior) -> None:
    if posterior._others is not None:
        raise ValueError(
            "posterior is a component already, so its parts cannot be centred. Take them from the "
            "posterior of the whole sum."
        )
    if posterior._slots or posterior.model._shape:
        raise ValueError(
            "centered=True takes the posterior of one function given its values, and no "
            "derivatives, integrals or correlated outputs. Take the component as it is."
        )


@follows_data
def component(
    posterior: Posterior,
    /,
    index: int | Sequence[int],
    *,
    include_mean: bool = False,
    centered: bool = False,
) -> Posterior:
    """The posterior of one part of f = m + f₀ + f₁ + …, for a kernel k₀ + k₁ + ….

    With C the covariance of the data, part i has mean kᵢ(x, X) C⁻¹(y − m) and covariance
    kᵢ(x, z) − kᵢ(x, X) C⁻¹ kᵢ(X, z). The parts' means add up to the posterior mean less m. Their
    variances do not add up, because the data tie the parts together. Nothing is factorised again.

    Args:
        posterior: The result of `condition` or `infer`, under any inference method.
        index: The position of the part in `posterior.model.kernel.kernels`, or a list of
            positions for the sum of those parts.
        include_mean: Add the model's mean m to this component. It belongs to none by default.
        centered: Take off the part's mean over the training rows, as in an additive model. Its
            band then shows its shape, without the level that the parts trade among themselves.
            `include_mean=True` adds every part's level too, so the means still add up to f's.

    Returns:
        A posterior for `predict`, `sample`, `sample_functions` and `.mean_function`.

    Example:
        ```python
        t = jnp.linspace(0, 5, 60)
        gp = jk.GP(jk.RBF(5.0) + jk.Periodic(), noise_variance=0.01)
        posterior = jk.condition(gp, t, t / 2 + jnp.sin(2 * jnp.pi * t))
        trend = jk.predict(jk.component(posterior, 0, include_mean=True), t)
        ```
    """
    require_posterior(posterior)
    if isinstance(posterior, Mixture):
        options = {"include_mean": include_mean, "centered": centered}
        return posterior._mapped(lambda member: component(member, index, **options))
    model = posterior.model
    if not isinstance(model.kernel, Sum):
        raise ValueError(
            f"The posterior's kernel is a {type(model.kernel).__name__}, but component needs a "
            "Sum, k1 + k2. Write c * (k1 + k2) as c * k1 + c * k2."
        )
    parts = model.kernel.kernels
    indices = _as_indices(index, len(parts))
    if not include_mean and isinstance(model.mean, Trend):
        mean: Any = Trend(Silenced(model.mean))
    else:
        mean = model.mean if include_mean else ZeroMean()
    if centered or isinstance(posterior._state, Centred):
        _require_centrable(posterior)
        found = _centred(restored(posterior), indices=indices, include_mean=bool(include_mean))
        state: Conditioned = unpinned(found)
    else:
        state = posterior._state.restricted(model.kernel, indices)
    return replace(
        posterior,
        model=replace(model._restricted(indices), mean=mean),
        _state=state,
        _others=(*(posterior._others or ()), *(k for i, k in enumerate(parts) if i not in indices)),
    )


# Further rows for a posterior, without starting again.


@program(mend=TOO_LARGE)
def _update(posterior: Any, data: Data, *, slots: Slots) -> Conditioned:
    model, state = posterior.model, posterior._state
    if slots != posterior._slots:  # the old rows get the new rows' slots, unused
        centers = view(model, unviewed(model, state.centers, posterior._slots), slots)[1]
        if model._shape:
            p = rows_each(model)
            centers = centers.at[:, -p:].set(state.centers[:, -p:])
        state = replace(state, centers=centers)
    return model._update(state, data, slots)


@program
def _whole_regression(posterior: Any, data: Data, *, slots: Slots) -> tuple[Kernel, Array, Array]:
    """The kernel, rows and noise after an update, for a method that chooses how much to spend."""
    state: Any = _update(posterior, data, slots=slots)
    return state.kernel, state.centers, state.noise


@follows_data
def update(
    posterior: Posterior,
    /,
    X_new: Any,
    y_new: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    given: Any = None,
) -> Posterior:
    """The posterior given further rows too. It equals `condition` on all the rows.

    With `Exact` it extends the Cholesky factor, in O(n²) for each new row, and factorises afresh
    only if the new rows call for more jitter. With `Sparse` it costs O(m³) and needs none of the
    old rows. `StateSpace`, `Vecchia` and `Panel` start again, in O(n). Hyperparameters are held.

    Args:
        posterior: The result of `condition` or `update`, for a `GP` or a `MultiOutputGP`.
        X_new: The new inputs, of shape `(k, d)`, or `(k,)` for one column.
        y_new: The new targets, with as many outputs as before.
        y_variance: The known noise variance of each new row, which is added to the model's.
        where: Which of the new targets count.
        given: The `offset` and `weight` of each new row.

    Example:
        ```python
        posterior = jk.condition(jk.GP(jk.RBF(), noise_variance=0.1), [0.0, 1.0], [0.3, -0.2])
        posterior = jk.update(posterior, [2.0], [0.1])
        ```
    """
    require_posterior(posterior)
    refuse_mixture(posterior, "update")
    model = posterior.model
    if posterior._others is not None:
        raise ValueError(
            "posterior is a component, but data bear on the whole sum. Update the posterior that "
            "it came from, and take the component of the result."
        )
    if not isinstance(model, Gaussian):
        raise ValueError(
            f"update needs the posterior of a GP. In a {type(model).__name__}, new rows move the "
            f"approximation at every old one. {AFRESH}"
        )
    if posterior._trend is not None:
        raise ValueError(f"update cannot move the coefficients of a Trend. {AFRESH}")
    groups_with_noise(model, X_new)
    schema = posterior._schema.with_groups_of(X_new, "X_new")
    rows = read_targets(schema, Arrays(X_new, y_new, y_variance, where, given), "y_new")
    X = model._check_rows(schema.numbers(X_new, "X_new"), "X_new")
    X = conformed(X, posterior._inputs, "X_new", "the training inputs")
    y, shape = as_array(rows.y, "y_new"), (len(X), *posterior._output_shape)
    if y.shape[:1] != shape[:1] or y.size != math.prod(shape):
        raise ValueError(
            f"y_new has shape {y.shape} and X_new has shape {X.shape}, but y_new must have those "
            f"rows, and the outputs that were conditioned on: shape {shape}."
        )
    if rows.where is None:
        without_gaps(y, None, "y_new")
    if isinstance(model.inference, Panel):  # which counts the groups of all the rows
        both = to_host((posterior._state.centers, points_of(X)))
        method = model.inference._for_inputs(model.kernel, namespace(*both).vstack(both))
        posterior = replace(posterior, model=replace(model, inference=method))
    pinned = restored(posterior)
    data = model._check_targets(X, y, rows.y_variance, rows.where, rows.given)
    pinned.model._check_problem(data)
    slots = joined(posterior._slots, slots_of(X))
    if chooses(model) and model.inference.rank is None:
        whole = _whole_regression(pinned, data, slots=slots)
        model = with_method(model, model.inference._suited(*whole, predicts=True, throw=True))
        pinned = restored(posterior := replace(posterior, model=model))
    state = _update(pinned, data, slots=slots)
    schema = schema.having(rows=schema.rows and data.rows and schema.rows + data.rows)
    return replace(posterior, _state=unpinned(state).checked(), _slots=slots, _schema=schema)


# How accurate a result of `Iterative` or `Vecchia` is.


class Diagnostics(Module):
    """How accurate a result of `Iterative` or `Vecchia` is.

    Attributes:
        converged: Whether every solve reached its tolerance, or `Vecchia`'s errors are small.
        residual: The largest relative residual ‖b − Ca‖ / ‖b‖, from a fresh product with C.
        steps: The number of conjugate-gradient steps.
        value: The estimate that `log_marginal_likelihood` returns; None for a posterior.
        standard_error: That of the estimate, from the spread of its probes; None for a posterior.
        likelihood_error: Under `Vecchia`, the nats that many more neighbours are expected to add
            to the log likelihood of each column of targets.
        mean_error: The root mean square by which they would move a row's mean given the earlier
            rows, in standard deviations of f.
        neighbors: The number that `Vecchia` took.
        rank: That of its low-rank part.
    """

    converged: Bool[Array, ""]
    residual: Float[Array, ""]
    steps: Int[Array, ""]
    value: Float[Array, ""] | None = None
    standard_error: Float[Array, ""] | None = None
    likelihood_error: Float[Array, ""] | None = None
    mean_error: Float[Array, ""] | None = None
    neighbors: Int[Array, ""] | None = None
    rank: Int[Array, ""] | None = None


@follows_data
def diagnose(
    gp_or_posterior: Any,
    /,
    X: Any = None,
    y: Any = None,
    *,
    y_variance: Any = None,
    where: Any = None,
    given: Any = None,
) -> Diagnostics:
    """The accuracy of a likelihood or a posterior under `Iterative` or `Vecchia`.

    `diagnose(gp, X, y)` computes the log marginal likelihood, with its standard error.
    `diagnose(posterior)` reports on the solve that `condition` made. A failed solve does not
    raise, nor does an approximation that other verbs would refuse.

    Example:
        ```python
        X = jnp.linspace(0, 10, 300)
        gp = jk.GP(jk.Matern32(), noise_variance=0.01, inference=jk.Iterative(rank=50))
        found = jk.diagnose(gp, X, jnp.sin(X))
        found.value, found.standard_error, found.residual, found.converged
        ```
    """
    if isinstance(gp_or_posterior, Mixture):  # that of its most probable member
        gp_or_posterior = gp_or_posterior._member(0)
    source, is_posterior = gp_or_posterior, isinstance(gp_or_posterior, Posterior)
    method = getattr(model := source.model if is_posterior else source, "inference", source)
    if not chooses(model) and (method is source or not isinstance(method, Iterative)):
        raise ValueError(
            "diagnose needs a GP with inference=Iterative() or Vecchia(), or its posterior, but "
            f"got {type(method).__name__}. No other method estimates its results."
        )
    if (X is None, y is None) != (is_posterior, is_posterior):
        raise ValueError(
            "diagnose takes a model with both X and y, or a posterior with neither: "
            "diagnose(gp, X, y) or diagnose(posterior)."
        )
    if chooses(model) and is_posterior:
        state = restored(source)._state
        if isinstance(state, Factorised):  # as a file has it, where all rows were neighbours
            zero, none = 0 * state.jitter, to_device(int32(0))
            sizes = {"neighbors": none + len(state.centers), "rank": none}
            errors = {"likelihood_error": zero, "mean_error": zero}
            return Diagnostics(state.converged, zero, none, **errors, **sizes)
        return Diagnostics(**method_of(model)._accuracy(state.kernel, state.centers, state.noise))
    if chooses(model):
        model, data = check_problem(model, X, y, y_variance, where, given)
        model = suited(model, data, throw=False)
        fields = method_of(model)._accuracy(*rough_regression(model, data))
        return Diagnostics(**fields, value=evidence(model, data).value)
    if is_posterior:
        report = source._state.report
        return Diagnostics(report.converged, report.residual, report.steps)
    found = evidence(*check_problem(source, X, y, y_variance, where, given))
    report = found.report
    return Diagnostics(
        report.converged, report.residual, report.steps, found.value, found.standard_error
    )

"""`summary`: a fitted model's estimates and their standard errors, as a table."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.frames import Schema
from jaxkern.core.parameters import Frozen, Module, checked, map_roles, replace, roles
from jaxkern.core.paths import Labelled, describe, leaf_paths, shown
from jaxkern.fitting.bounds import as_boxes
from jaxkern.fitting.fit import as_problem
from jaxkern.fitting.objective import Coordinates, Problem, ravel
from jaxkern.fitting.search import loss_and_gradient
from jaxkern.gp.model import Model
from jaxkern.gp.reading import Arrays, read_data
from jaxkern.gp.suiting import suited
from jaxkern.gp.verbs import checked_problem, condition, require_model
from jaxkern.inference.base import TOO_LARGE
from jaxkern.kernels.reading import labelled
from jaxkern.means import Trend
from jaxkern.optimise.implicit import constant
from jaxkern.optimise.lbfgs import Loss
from jaxkern.prediction import Prediction
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import repeat_while, select
from jaxkern.runtime.pinning import remembering, schema_field
from jaxkern.runtime.programs import driver, for_loop

# Standard errors from the observed information, which is found from differences of gradients.
#
# So it needs no program but the fit's own, and no second derivative of any inference method.


def _each(fn: Any, rows: Array) -> Any:
    return jax.lax.map(fn, rows) if namespace(rows) is jnp else np.array(list(map(fn, rows)))


def _curvature(loss: Loss, x: Array, longest: Array, direction: Array) -> Float[Array, " k"]:
    """A column of the Hessian. The step shrinks until it is well within a standard error."""

    def shorter(state: tuple[Array, Array]) -> tuple[Array, Array]:
        h = state[0] / 8
        ahead, behind = _each(
            lambda point: loss(point)[2], x + h * direction * np.array([[1], [-1]], x.dtype)
        )
        return h, (ahead - behind) / (2 * h)

    def too_long(state: tuple[Array, Array]) -> Array:
        h, column = state
        return ~(h**2 * abs(column @ direction) < 20 * longest) & (h > 1e-4 * longest)

    return repeat_while(too_long, shorter, (8 * longest, x * np.nan))[1]


def _inverse(H: Array, flat: Bool[Array, " k"], h: Array) -> tuple[Array, Array]:
    """Roots of the inverse where the curvature is clearly positive, and of the other directions."""
    xp = namespace(H)
    scale = xp.where(flat, 1, H.diagonal()) ** -0.5
    S = xp.where(flat | flat[:, None] | ~xp.isfinite(H), 0, scale * H * scale[:, None])
    values, vectors = xp.linalg.eigh((S + S.T) / 2)
    # The asymmetry shows the rounding error of the differences, and h² their truncation error.
    clear = values > 2 * abs(S - S.T).max() + 2 * h**2
    vectors = scale[:, None] * vectors
    return vectors * clear / xp.sqrt(xp.where(clear, values, 1)), vectors * ~clear


@driver(mend=TOO_LARGE)
def standard_errors(problem: Problem, on_bounds: Any) -> tuple[Array, Any, Array]:
    """The loss, the trained leaves' standard errors, and what a Newton step promises to gain.

    The entries that `on_bounds` marks are held.
    """
    padded, problem = problem.padded(), to_host(problem)
    coordinates = Coordinates.of(problem)
    loss, x = (
        for_loop(loss_and_gradient, padded, coordinates),
        coordinates.vector(coordinates.template),
    )
    (value, error, gradient), xp = loss(x), namespace(x)
    if not len(x):
        return value, coordinates.template, 0 * error
    identity, number = xp.eye(len(x), dtype=x.dtype), x.dtype.type
    h = select((error > 0) | (x.dtype == np.float32), number(0.02), number(1e-3))
    H = _each(lambda direction: _curvature(loss, x, h, direction), identity)
    # A logarithm that may be ten more or less says nothing, as for a variance that goes to zero.
    least = coordinates.each(lambda _, role: 0.01 if role.positive else 1e-10)
    held = ravel(to_host(on_bounds), x) > 0
    root, rest = _inverse(H, held | ~(H.diagonal() > least), h)
    rest = xp.where(held[:, None], 0, rest)
    origin = ravel(coordinates.raw(0 * x), x)
    J = _each(lambda direction: ravel(coordinates.raw(direction), x) - origin, identity).T
    known, unknown = (((J @ part) ** 2).sum(axis=1) for part in (root, rest))
    errors = coordinates.unravel(
        xp.where(~held & (unknown < 10 * h**2 * known), xp.sqrt(known), np.nan)
    )
    sizes = map_roles(lambda v, role: v if role.positive else 1, problem.trained(problem.model))
    return (
        value,
        jax.tree.map(lambda a, b: a * b, errors, sizes),
        ((gradient @ root) ** 2).sum() / 2,
    )


_MOST = 500  # numbers to estimate: each costs two gradients
_SHOWN = 24  # entries of one array
_HEAD = "parameter", "estimate", "standard error"


class _Array(NamedTuple):
    """Some rows of the table."""

    path: str
    values: Any
    errors: Any  # None if it is held
    names: Sequence[str]  # along its first axis, if there are any
    on_bound: Any = False


class Summary(Module):
    """The result of `summary`. It prints as a table, in a terminal and in a notebook.

    Attributes:
        estimates: The model.
        standard_errors: A pytree like it. An entry is NaN if it is held, on a bound or not
            identified.
        log_marginal_likelihood: That of the model.
        trend: The distribution of a `Trend`'s coefficients, or None.
    """

    estimates: Any
    standard_errors: Any
    log_marginal_likelihood: Float[Array, ""]
    trend: Prediction | None
    _gain: Float[Array, ""]  # in nats, that a Newton step promises
    _trained: tuple[bool, ...] = eqx.field(static=True)
    _on_bounds: Any = None  # booleans like the model, if there were bounds
    _schema: Schema = schema_field()

    def _arrays(self) -> Iterator[_Array]:
        model, columns = self.estimates, self._schema.columns
        bounded = jax.tree.leaves(self._on_bounds) or [False] * len(self._trained)
        for path, value, error, role, trained, on_bound in zip(
            leaf_paths(model),
            jax.tree.leaves(labelled(model, self._schema.names)),
            jax.tree.leaves(self.standard_errors),
            roles(model),
            self._trained,
            bounded,
            strict=True,
        ):
            if not role.fixed and not path.startswith("inference"):
                value, names = (
                    (value.values, value.names) if type(value) is Labelled else (value, ())
                )
                yield _Array(path, value, error if trained else None, names, on_bound)
        if self.trend is not None:
            yield _Array("trend", self.trend.mean, self.trend.std, model.mean._names(columns))

    def _table(self) -> Iterator[tuple[str, str, str]]:
        for path, values, errors, names, on_bound in self._arrays():
            if values.size > _SHOWN and not names:
                yield path, shown(values), "held" if errors is None else shown(errors)
                continue
            for index, value in np.ndenumerate(np.asarray(values)):
                label = f"{path}{list(index) or ''}" + (f" ({names[index[0]]})" if names else "")
                error = "held" if errors is None else f"{np.asarray(errors)[index]:.3g}"
                is_bounded = np.broadcast_to(on_bound, values.shape)[index]
                cause = "on a bound" if is_bounded else "not identified"
                yield label, f"{value:.6g}", error.replace("nan", cause)

    def _notes(self) -> Iterator[str]:
        rows = "" if self._schema.rows is None else f" on {self._schema.rows:,} rows"
        value = shown(self.log_marginal_likelihood, 8)
        yield f"{type(self.estimates).__name__}{rows}: log marginal likelihood {value}"
        if not self._gain < 0.05:
            yield (
                "This is no free optimum, so the errors mean little. Fit the model, and pass the "
                "same frozen= and bounds= here."
            )

    @property
    def _is_one(self) -> bool:
        return not is_traced(self._gain) and np.ndim(self._gain) == 0

    def __repr__(self) -> str:
        if not self._is_one:
            return describe(self)
        rows = [_HEAD, *self._table()]
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = (f"{name:<{a}}  {value:>{b}}  {error:>{c}}" for name, value, error in rows)
        return "\n".join([*self._notes(), *lines])

    def _repr_html_(self) -> str | None:
        if not self._is_one:
            return None

        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        body = "".join(row(cells, "td") for cells in self._table())
        return f"{notes}<table><thead>{row(_HEAD, 'th')}</thead><tbody>{body}</tbody></table>"


def _on_bounds(model: Model, bounds: Any) -> Any:
    """For each entry of each leaf, whether it has reached a bound."""
    leaves, structure = jax.tree.flatten(to_host(model))
    units = [np.ones(v.shape, v.dtype) if eqx.is_inexact_array(v) else None for v in leaves]
    found = (
        np.zeros(v.shape, bool) if box is None else (v <= box.given[0]) | (v >= box.given[1])
        for v, box in zip(leaves, as_boxes(bounds or {}, model, units), strict=True)
    )
    return jax.tree.unflatten(structure, found)


@follows_data
def summary(
    model: Model,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    frozen: Frozen = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
) -> Summary:
    """A fitted model's parameters, with standard errors from the observed information.

    That is the Hessian of −log p(y | X), with positive parameters in logarithms and then the delta
    method. A parameter is not identified if it trades off exactly with others, or has run off
    towards zero or infinity. The arguments are those of `fit`. Inducing points are held, and so
    is a parameter that ended on one of the `bounds`.

    Example:
        ```python
        X = jnp.linspace(0, 10, 30)
        y = jnp.sin(X) + 0.1 * jax.random.normal(jax.random.key(0), (30,))
        print(jk.summary(jk.fit(jk.GP(jk.RBF()), X, y).model, X, y))
        ```
    """
    require_model(model)
    model, arrays, schema = read_data(model, Arrays(X, y, y_variance, where))
    data = checked_problem(model, arrays)[1]
    model = checked(model)
    problem = as_problem(suited(model, data), data, frozen, None, None)
    paths = leaf_paths(problem.model)
    mask = tuple(
        m and not path.startswith("inference") for m, path in zip(problem.mask, paths, strict=True)
    )
    problem = replace(problem, mask=mask)
    if (
        count := sum(leaf.size for leaf in jax.tree.leaves(problem.trained(problem.model)))
    ) > _MOST:
        raise ValueError(
            f"The model has {count:,} numbers to estimate, but summary takes up to {_MOST}. Hold "
            "some, such as a network's weights, with frozen=."
        )
    held = problem.trained(_on_bounds(constant(problem.model), bounds))
    loss, errors, gain = standard_errors(constant(problem), held, rows=len(data.X))
    found = dict(zip(leaf_paths(errors), jax.tree.leaves(errors), strict=True))
    leaves = dict(zip(leaf_paths(model), jax.tree.leaves(model), strict=True))
    errors = [found.get(path, np.full(v.shape, np.nan, loss.dtype)) for path, v in leaves.items()]
    trend = None
    if isinstance(model.mean, Trend):
        trend = condition(model, X, y, y_variance=y_variance, where=where).trend
    parts = jax.tree.unflatten(jax.tree.structure(model), errors), -loss, trend, gain
    trained = tuple(path in found for path in leaves)
    on_bounds = None if bounds is None else _on_bounds(model, bounds)
    table = Summary(model, *to_device(parts), trained, on_bounds)
    return remembering(table, schema.having(rows=data.rows))

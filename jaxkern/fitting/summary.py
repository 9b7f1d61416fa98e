"""`summary`: a fitted model's estimates, standard errors and intervals, as a regression table."""

import html
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import is_traced, namespace, to_device, to_host
from jaxkern.core.frames import Schema
from jaxkern.core.parameters import Frozen, Module, checked, map_roles, replace, roles
from jaxkern.core.paths import Labelled, describe, leaf_paths, shown
from jaxkern.fitting.bounds import as_boxes
from jaxkern.fitting.fit import as_problem
from jaxkern.fitting.information import Information, information
from jaxkern.fitting.objective import Problem, ravel
from jaxkern.gp.model import Model
from jaxkern.gp.reading import Arrays, read_data
from jaxkern.gp.suiting import suited
from jaxkern.gp.verbs import checked_problem, condition, require_model
from jaxkern.kernels.algebra import Power, Product, Sum
from jaxkern.kernels.reading import labelled
from jaxkern.means import Trend
from jaxkern.optimise.implicit import constant
from jaxkern.prediction import Prediction, shaped
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import remembering, schema_field

_MOST = 500  # numbers to estimate: each costs two gradients
_SHOWN = 24  # entries of one array
_HEAD = "parameter", "estimate", "standard error", "2.5%", "97.5%"
_QUANTILE = 1.959963984540054

Entry: TypeAlias = tuple[int, int]
"""One number of a model: that of its leaf, and its place there."""


class _Row(NamedTuple):
    """One of the table. `cause` says why it has no standard error, should it have none."""

    name: str
    estimate: float
    error: float
    is_positive: bool = False
    cause: str = "not identified"
    array: str = ""  # the path of a large array that it is an entry of

    @property
    def interval(self) -> tuple[float, float]:
        """Wald's, which for a positive parameter is taken in logarithms."""
        half = _QUANTILE * self.error
        if self.is_positive and self.estimate > 0:
            with np.errstate(over="ignore"):
                factor = float(np.exp(half / self.estimate))
            return self.estimate / factor, self.estimate * factor
        return self.estimate - half, self.estimate + half

    @property
    def cells(self) -> tuple[str, ...]:
        """Its text."""
        if not self.error > 0:
            return self.name, f"{self.estimate:.6g}", self.cause, "", ""
        # An estimate that is far larger than its error needs further digits.
        digits = 3 + int(math.log10(min(max(abs(self.estimate) / self.error, 10), 1e9)))
        ends = (f"{end:.{digits}g}" for end in self.interval)
        return self.name, f"{self.estimate:.{max(6, digits)}g}", f"{self.error:.3g}", *ends


def _product_of(factors: list[_Row], relative_error: float) -> _Row:
    """One row for some variances, under the path that they share."""
    steps = zip(*(row.name.split(".")[:-1] for row in factors), strict=False)
    shared = ".".join(same[0] for same in itertools.takewhile(lambda s: len(set(s)) == 1, steps))
    names = " × ".join(row.name.removeprefix(f"{shared}.") for row in factors)
    value = math.prod(row.estimate for row in factors)
    return _Row(f"{shared}: {names}" if shared else names, value, value * relative_error, True)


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
    # The variances that multiply, and the standard error of each product's logarithm.
    _products: tuple[tuple[Entry, ...], ...] = eqx.field(static=True, default=())
    _product_errors: Float[Array, " products"] | None = None
    _schema: Schema = schema_field()

    def _terms(self) -> Iterator[_Row]:
        if self.trend is not None:
            names = self.estimates.mean._names(self._schema.columns)
            yield from _entries("trend", self.trend.mean, self.trend.std, names)

    def _parameters(self) -> dict[Entry, _Row]:
        model, found = self.estimates, {}
        values = jax.tree.leaves(labelled(model, self._schema.names))
        errors, bounded = jax.tree.leaves(self.standard_errors), jax.tree.leaves(self._on_bounds)
        for i, (path, role) in enumerate(zip(leaf_paths(model), roles(model), strict=True)):
            if role.fixed or path.startswith("inference"):
                continue
            value = values[i]
            value, names = (value.values, value.names) if type(value) is Labelled else (value, ())
            for j, row in enumerate(_entries(path, value, errors[i], names)):
                cause = "on a bound" if bounded and np.ravel(bounded[i])[j] else row.cause
                cause = cause if self._trained[i] else "held"
                found[i, j] = row._replace(is_positive=role.positive, cause=cause)
        return found

    def _rows(self) -> Iterator[_Row]:
        """The trend and then the parameters, with products in the place of factors that trade."""
        yield from self._terms()
        rows, merged = self._parameters(), dict[Entry, list[_Row]]()
        for k, entries in enumerate(self._products):
            factors = [rows[entry] for entry in entries]
            lost = {
                entry
                for entry, row in zip(entries, factors, strict=True)
                if math.isnan(row.error) and row.cause == "not identified"
            }
            if len(lost) > 1:
                merged |= {entry: [] for entry in lost - merged.keys()}
                error = float(np.asarray(self._product_errors)[k])
                merged[max(lost)].append(_product_of(factors, error))
        for entry, row in rows.items():
            yield from merged.get(entry, [row])

    def to_dict(self) -> dict[str, list[Any]]:
        """The table's columns, for `pandas.DataFrame` or `polars.DataFrame`. A blank is NaN."""
        if not self._is_one:
            raise ValueError("to_dict needs the summary of one model, outside jit and vmap.")
        rows = [(row.name, row.estimate, row.error, *row.interval) for row in self._rows()]
        return {name: [row[j] for row in rows] for j, name in enumerate(_HEAD)}

    def _table(self) -> Iterator[tuple[str, ...]]:
        for array, group in itertools.groupby(self._rows(), lambda row: row.array):
            rows = list(group)
            if not array:
                yield from (row.cells for row in rows)
                continue
            values, errors = (shown(column) for column in np.array([row[1:3] for row in rows]).T)
            yield array, values, "held" if rows[0].cause == "held" else errors, "", ""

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
        first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ([name.ljust(first), *map(str.rjust, cells, others)] for name, *cells in rows)
        return "\n".join([*self._notes(), *("  ".join(line).rstrip() for line in lines)])

    def _repr_html_(self) -> str | None:
        if not self._is_one:
            return None

        def row(cells: tuple[str, ...], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        body = "".join(row(cells, "td") for cells in self._table())
        return f"{notes}<table><thead>{row(_HEAD, 'th')}</thead><tbody>{body}</tbody></table>"


def _entries(path: str, values: Any, errors: Any, names: Any) -> Iterator[_Row]:
    """The rows of an array, which may have names along its first axis."""
    values, errors = np.asarray(values), np.asarray(errors)
    array = path if values.size > _SHOWN and not names else ""
    for index, value in np.ndenumerate(values):
        name = f"{path}{list(index) or ''}" + (f" ({names[index[0]]})" if names else "")
        yield _Row(name, float(value), float(errors[index]), array=array)


def _products(model: Model) -> list[tuple[Entry, ...]]:
    """For each term of the kernel, when it is multiplied out, the variances that scale it."""
    leaves, structure = jax.tree.flatten(model)

    def times(*factors: list[tuple[Entry, ...]]) -> list[tuple[Entry, ...]]:
        return [tuple(sorted(sum(each, ()))) for each in itertools.product(*factors)]

    def terms(node: Any) -> list[tuple[Entry, ...]]:
        if isinstance(node, tuple | Sum):
            return [term for part in getattr(node, "kernels", node) for term in terms(part)]  # type: ignore[union-attr]
        fields = vars(node)
        parts = node.kernels if isinstance(node, Product) else [fields.get("kernel")]
        factors = [terms(part) for part in parts if isinstance(part, Module)]
        if type(i := fields.get("variance")) is int:
            factors.append([((i, j),) for j in range(leaves[i].size)])
        return times(*factors * (node.exponent if isinstance(node, Power) else 1))

    numbered = jax.tree.unflatten(structure, range(len(leaves)))
    if (outputs := getattr(numbered, "outputs", None)) is None:
        return list(dict.fromkeys(terms(numbered.kernel)))
    pairs = zip(numbered._kernels, outputs, strict=True)
    return list(dict.fromkeys(term for pair in pairs for term in times(*map(terms, pair))))


def _with_likelihood(
    trend_of: Callable[[Model], Prediction], model: Any, problem: Problem, found: Information
) -> Prediction:
    """The trend, with what the likelihood's own parameters, such as cuts, add to its covariance."""
    trend, raw = trend_of(model), to_host(problem.raw(problem.model))
    leaves, structure = jax.tree.flatten(raw)
    paths = np.repeat(leaf_paths(raw), [leaf.size for leaf in leaves]).astype(str)
    if not len(places := np.flatnonzero(np.strings.startswith(paths, "likelihood"))):
        return trend
    xp, root, slopes = namespace(found.root, trend.mean), found.root[places], []
    for place, error in zip(places, (root**2).sum(axis=1) ** 0.5, strict=True):
        step = xp.clip(error / 10, 1e-3, 0.1)
        x = ravel(raw, step[None]) + step * (np.arange(len(paths)) == place)
        parts = xp.split(x, np.cumsum([leaf.size for leaf in leaves])[:-1])
        moved = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
        likelihood = problem.model_at(jax.tree.unflatten(structure, moved)).likelihood
        slopes.append((trend_of(replace(model, likelihood=likelihood)).mean - trend.mean) / step)
    extra = xp.stack(slopes).reshape(len(places), -1).T @ root
    covariance = trend.covariance + extra @ extra.T
    return shaped(trend.mean, covariance.diagonal(), covariance)


def _on_bounds(model: Model, bounds: Any) -> Any:
    """For each entry of each leaf, whether it has reached a bound."""
    leaves, structure = jax.tree.flatten(to_host(model))
    units = [np.ones(v.shape, v.dtype) if eqx.is_inexact_array(v) else None for v in leaves]
    found = (
        np.zeros(v.shape, bool) if box is None else (v <= box.given[0]) | (v >= box.given[1])
        for v, box in zip(leaves, as_boxes(bounds or {}, model, units), strict=True)
    )
    return jax.tree.unflatten(structure, found)


def _errors(model: Model, problem: Problem, found: Information) -> tuple[Any, tuple, Array]:
    """Standard errors like the model; the products of trained variances; and their logarithms'."""
    trained = to_host(problem.trained(problem.model))
    sizes = map_roles(lambda v, role: v if role.positive else np.ones(v.shape, v.dtype), trained)
    sizes = dict(zip(leaf_paths(sizes), jax.tree.leaves(sizes), strict=True))
    eye = np.eye(len(found.root), dtype=found.root.dtype)
    ends = np.cumsum([size.size for size in sizes.values()], dtype=int)
    units = dict(zip(sizes, np.split(eye, ends), strict=False))  # for each entry of each leaf

    def of_leaf(path: str, leaf: Any) -> Array:
        if path not in units:
            return np.full(leaf.shape, np.nan, eye.dtype)  # type: ignore[return-value]
        return found.errors(units[path]).reshape(leaf.shape) * sizes[path]

    paths, (leaves, structure) = leaf_paths(model), jax.tree.flatten(model)
    products = {
        entries: sum(units[paths[i]][j] for i, j in entries if paths[i] in units)
        for entries in _products(model)
        if len({i for i, _ in entries if paths[i] in units}) > 1
    }
    sums = np.array([*products.values()], eye.dtype).reshape(len(products), len(eye))
    errors = jax.tree.unflatten(structure, map(of_leaf, paths, leaves))
    return errors, tuple(products), found.errors(sums)  # type: ignore[arg-type]


@follows_data
def summary(
    model: Model,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    given: Any = None,
    frozen: Frozen = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
) -> Summary:
    """A fitted model's regression table: estimates, standard errors and 95% intervals.

    A `Trend`'s terms come first, by name. The other errors are from the Hessian of −log p(y | X),
    with positive parameters in logarithms and then the delta method. A parameter is not identified
    if it trades off exactly with others, or has run off towards zero or infinity. Variances that
    only their product identifies share one row.

    The arguments are those of `fit`. Inducing points are held, and so
    is a parameter that ended on one of the `bounds`.

    Example:
        ```python
        X = jnp.linspace(0, 10, 30)
        y = jnp.sin(X) + 0.1 * jax.random.normal(jax.random.key(0), (30,))
        print(jk.summary(jk.fit(jk.GP(jk.RBF()), X, y).model, X, y))
        ```
    """
    require_model(model)
    model, arrays, schema = read_data(model, Arrays(X, y, y_variance, where, given))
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
    found = information(constant(problem), held, rows=len(data.X))
    errors, products, product_errors = _errors(model, problem, found)

    def trend_of(model: Model) -> Prediction:
        return to_host(
            condition(model, X, y, y_variance=y_variance, where=where, given=given).trend
        )

    has_trend = isinstance(model.mean, Trend)
    trend = _with_likelihood(trend_of, model, problem, found) if has_trend else None
    trained = tuple(path in itertools.compress(paths, mask) for path in leaf_paths(model))
    on_bounds = None if bounds is None else _on_bounds(model, bounds)
    parts = to_device((errors, -found.loss, trend, found.gain))
    table = Summary(model, *parts, trained, on_bounds, products, to_device(product_errors))
    return remembering(table, schema.having(rows=data.rows))

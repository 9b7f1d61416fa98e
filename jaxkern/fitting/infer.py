"""`infer`: the posterior with the hyperparameters and the mean integrated out."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from jaxkern.core.arrays import on_host, to_device, to_host
from jaxkern.core.errors import ConvergenceError, InfeasibleError, about_precision
from jaxkern.core.frames import Schema
from jaxkern.core.parameters import Frozen, cast, replace, trainable
from jaxkern.core.paths import with_leaves
from jaxkern.covariance.matrices import dense
from jaxkern.covariance.nystrom import spread_rows
from jaxkern.fitting.bounds import Opened
from jaxkern.fitting.fit import FitResult, fitted_by, warned
from jaxkern.fitting.objective import Problem, ravel
from jaxkern.fitting.prior import Prior, within
from jaxkern.fitting.search import from_starts, loss_of
from jaxkern.gp.mixture import Mixture
from jaxkern.gp.model import Data, Model, require_identified, sized
from jaxkern.gp.posterior import noting_model, padded_data
from jaxkern.gp.reading import Arrays, read_data
from jaxkern.gp.regression import Gaussian
from jaxkern.gp.suiting import rough_regression, suited
from jaxkern.gp.verbs import checked_problem, require_model
from jaxkern.inference.base import TOO_LARGE, Fitted
from jaxkern.inference.panel.groups import parts_of
from jaxkern.means import ConstantMean, LinearMean, Trend
from jaxkern.observe.functionals import points_of, slots_of
from jaxkern.optimise import lbfgs, quadrature
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.loops import stacked_for, watching
from jaxkern.runtime.memory import memory_limit
from jaxkern.runtime.pinning import Traces, pinned, pinned_to, record, unpinned
from jaxkern.runtime.programs import program
from jaxkern.runtime.threads import threads_for
from jaxkern.runtime.tiles import take

_MOST = 200  # numbers to integrate over
_MOST_MEMBERS = 64
_PLENTY = 500  # rows or groups for each number, from which its doubt does not matter
_WIDE = 30  # independent stretches of f, from which Student's interval is nearly a normal one
_FEW = 4  # members, which are enough to carry the doubt of one variance
_SPARE = 2**30  # bytes, for members that the number of rows alone would not ask for
_NEAR = 8  # nats above the best, within which a start may have ended at a mode that matters
_ELSE = (
    "Hold some with frozen=, or narrow them with bounds= or log_prior=. Or sample them with "
    "NumPyro's NUTS, through log_marginal_likelihood. fit and condition take them as known."
)


def _numbers(model: Model, data: Data, frozen: Frozen) -> collections.Counter[str]:
    """How many are trained in each field of the model, but for inducing points."""
    found = collections.Counter[str]()
    leaves = jax.tree.leaves_with_path(model)
    for (path, leaf), moves in zip(leaves, model._trained(frozen, data), strict=True):
        found[path[0].name] += leaf.size * moves * (path[0].name != "inference")
    return found


def sizes(model: Model, data: Data, frozen: Frozen) -> tuple[int, int]:
    """How many targets count, and how many numbers a fit takes from them."""
    kept = True if data.where is None else to_host(data.where).T
    n = np.broadcast_to(kept, data.y.shape[::-1]).sum()
    return int(n), _numbers(model, data, frozen).total()


def _members_for(share: float) -> int:
    """How many represent a doubt that adds this share to a variance."""
    return int(np.clip(2 ** np.floor(np.log2(1000 * share)), 8, _MOST_MEMBERS))


def _fewest_groups(model: Model, data: Data) -> float:
    """The least number of labels in a column that some term is grouped by."""
    X, terms = to_host(points_of(data.X)), [term for k in model._kernels for term in parts_of(k)]
    columns = {j for term in terms for j in term._grouped_by(range(X.shape[1]))}
    return min((len(np.unique(X[:, j])) for j in columns), default=np.inf)


def _room(model: Model, data: Data) -> int:
    """How many members memory can spare: at least a few, if the device holds them with ease."""
    problem = _repeated(model, 1), record((model,), data.X), data
    one = jax.eval_shape(functools.partial(_conditioned, count=1), *problem)
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(one))
    count = max(1, min(max(_SPARE // size, _FEW), memory_limit() // (3 * size)))
    return 2 ** int(np.log2(count))


def _count(model: Model, data: Data, frozen: Frozen) -> int:
    """How many members are needed. Doubt of k numbers adds about k / n to a variance."""
    n, k = sizes(model, data, frozen)
    is_settled = n >= _PLENTY * k or n >= max(2000, 50 * k)
    if k > _MOST and not is_settled:
        raise InfeasibleError(
            f"The model has {k:,} numbers to integrate over, but infer takes up to {_MOST} on so "
            f"few rows. {_ELSE}"
        )
    count = 1 if is_settled else _members_for(k / n)
    # What is known of the groups' variance rests on their number, however many rows each has.
    if count < _MOST_MEMBERS and 0 < k <= _MOST and (g := _fewest_groups(model, data)) < _PLENTY:
        return max(count, min(_members_for(1 / g), _room(model, data)))
    return count


@program
def _overlap(model: Model, data: Data) -> Array:
    """The mean squared correlation of two rows: one over how many independent stretches f has."""
    kernel, X, _ = rough_regression(model, data)
    K = dense(kernel, X[spread_rows(len(X), 256, 0)])
    pairs = jnp.outer(K.diagonal(), K.diagonal())
    return jnp.sum(jnp.tril(K, -1) ** 2) / jnp.sum(jnp.tril(pairs, -1))


def _count_at(mode: Model, data: Data, frozen: Frozen) -> int:
    """`_count`, given the lengthscales. A short span shows little of the kernel's variance."""
    if (count := _count(mode, data, frozen)) > 1:
        return count
    numbers = _numbers(mode, data, frozen)
    if not numbers["kernel"] or numbers.total() > _MOST:
        return 1
    is_short = _overlap(pinned(mode, data.X), data) > 1 / _WIDE
    return min(_FEW, _room(mode, data)) if is_short else 1


def _and_inference(model: Model, frozen: Frozen) -> Frozen:
    """What is frozen, and any inducing points."""
    trained = jax.tree.unflatten(jax.tree.structure(model), trainable(model, frozen))

    def held(parts: Model) -> Any:
        pairs = zip(*map(jax.tree.leaves, (parts, with_leaves(parts, trained))), strict=True)
        return parts.inference, [leaf for leaf, moves in pairs if not moves]

    return held


def _ignores_mean(log_prior: Any, model: Model) -> bool:
    moved = replace(model, mean=jax.tree.map(lambda leaf: 2 * abs(leaf) + 1, model.mean))
    return log_prior is None or log_prior(model) == log_prior(moved)


def _as_trend(
    model: Model, data: Data, *, frozen: Frozen, bounds: Any, log_prior: Any, objective: Any
) -> Trend | None:
    """The `Trend` that is the model's mean with a flat prior, if nothing more is known of it."""
    if type(model.mean) not in (ConstantMean, LinearMean) or objective is not None:
        return None
    # Labels that a line separates leave a flat prior improper, but many rows seldom do.
    if not isinstance(model, Gaussian) and _count(model, data, frozen) > 1:
        return None
    columns = list(range(data.X.shape[1])) if type(model.mean) is LinearMean else []
    outputs = data.y.size // len(data.y)
    if (
        _numbers(model, data, frozen)["mean"] != (1 + len(columns)) * outputs
        or any(str(path).lstrip(".").startswith("mean") for path in bounds or ())
        or not _ignores_mean(log_prior, model)
    ):
        return None
    with_trend = replace(model, mean=Trend(columns or None))
    try:  # a method may take no trend, or the rows may not determine it
        with_trend._check()
        require_identified(with_trend, data)
    except ValueError:
        return None
    return with_trend.mean  # type: ignore[return-value]


class _Search:
    """`from_starts` for the mode of the posterior. It keeps what the integration needs."""

    def __init__(self, options: dict[str, Any], is_trained: bool):
        self.options, self.is_trained = options, is_trained
        self.seen = list[list[tuple[float, Any]]]()

    def __call__(self, problem: Problem, key: Any, **options: Any) -> lbfgs.Path:
        boxes = tuple(box and Opened(*box) for box in problem.boxes)
        self.problem = problem = replace(problem, boxes=boxes)
        is_mixed = _count(problem.model, problem.data, self.options["frozen"]) > 1
        self.trend = _as_trend(problem.model, problem.data, **self.options)
        with np.errstate(all="ignore"):
            self.prior = Prior.of(to_host(problem), self.trend is not None)
        # Many rows have one mode that matters, and an optimizer has come near it.
        options["resumes"] |= self.is_trained and not is_mixed
        path = from_starts(problem, key, tilted=self._tilted, **options)
        # The weights judge a mixture, and need no mode to have been reached.
        return path._replace(converged=path.converged | is_mixed)

    def _tilted(self, loss: lbfgs.Loss) -> lbfgs.Loss:
        """The loss with the prior. It notes where it is level, and ends a start at a known mode."""
        loss, modes = self.prior.added_to(loss), list[tuple[float, Any]]()
        self.seen.append(level := list[tuple[float, Any]]())

        def noted(x: Array) -> Any:
            value, error, gradient = loss(x)
            # Points nearer than this are the search's own last steps, or give it a curvature.
            if any(value > low and 0.05 < abs(x - mode).max() < 0.4 for low, mode in modes):
                return value, error, 0 * gradient
            for points, slope in [(level, 0.2), (modes, 1e-3)]:
                if abs(gradient).max(initial=0) < slope:
                    points.append((float(value), x))
            return value, error, gradient

        return noted

    def ends(self) -> list[Any]:
        """Where the starts came to rest, not far above the best. Each loss has its own level."""
        return [
            x
            for level in self.seen
            for value, x in sorted(level, key=lambda pair: pair[0])
            if value < min(value for value, _ in level) + _NEAR
        ]


def _integrated(search: _Search, mode: Model, count: int, progress: Any) -> tuple[Model, Any]:
    """A stack of so many models, beginning with the mode, and their weights."""
    problem, prior = to_host(search.problem), search.prior
    coordinates, at_mode = prior.coordinates, with_leaves(problem.model, to_host(mode))
    best: Any = coordinates.vector(problem.raw(at_mode))
    free = ~within(coordinates, "inference") & ~coordinates._is_zero
    free &= True if prior.box is None else ~prior.positive | (prior.box.upper > prior.box.lower)
    if not (free & ~prior.flat).any():
        return _repeated(mode, 1), np.ones(1)
    loss: Any = prior.added_to(loss_of(search.problem.padded(), coordinates))

    def whole(part: np.ndarray) -> Any:
        x = best.copy()
        x[free] = part
        return x

    with watching("infer", None, progress, best) as watch:

        def energy(part: np.ndarray) -> tuple[float, np.ndarray]:
            value, _, gradient = loss(whole(part))
            if watch is not None:
                watch(value)
            return float(value) if np.isfinite(value) else np.inf, gradient[free].astype(float)

        start, others = best[free].astype(float), [x[free].astype(float) for x in search.ends()]
        region = prior.centre[free], 1.5 * prior.positive[free]
        # The fewest rows have the oddest posteriors, and the cheapest draws.
        size = 2 * count if count == _MOST_MEMBERS else 7 * max(count, 8) // 8
        sample = quadrature.draws(energy, start, others, *region, size, prior.is_weak)
    if sample is None or not prior.is_weak and _runs_off(sample, prior, free):
        raise ConvergenceError(
            about_precision(
                "infer cannot trust its weights, since its draws do not cover the posterior of the "
                "hyperparameters. That is improper if a log_prior leaves out a lengthscale or a "
                f"variance, and lost in rounding if noise_variance is held too near zero. {_ELSE}"
            )
        )
    points, weights = quadrature.thinned(sample, start, count, ~prior.flat[free])
    # A member that has no weight must not fail, so it repeats the mode.
    values = prior.values(np.stack([*map(whole, np.where(weights[:, None] > 0, points, start))]))
    values = np.where(free, values, ravel(problem.trained(at_mode), values[0]))
    found = stacked_for(count, lambda i: coordinates.unravel(values[i]), ())
    return with_leaves(_repeated(mode, count), found), weights


def _runs_off(sample: quadrature.Sample, prior: Prior, free: np.ndarray) -> bool:
    """Whether values e⁴⁰ from the data's scales have weight. Only overflow holds such a density."""
    apart = (sample.points - prior.centre[free]) * (prior.positive * prior.coordinates.units)[free]
    return sample.weights @ (abs(apart) > 40).any(axis=1) > 0.01


def _repeated(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda leaf: np.broadcast_to(leaf, (count, *leaf.shape)), to_host(tree))


def _members(search: _Search, mode: Model, count: int, progress: Any) -> tuple[Model, Any]:
    """`_integrated`, again and again until the method has room for every member."""
    while True:
        models, weights = _integrated(search, mode, count, progress)
        roughest = jax.tree.map(lambda stack: stack.min(axis=0), models)
        if (wider := sized(roughest)) is roughest:
            return models, weights
        mode, problem = replace(mode, inference=wider.inference), search.problem
        search.problem = replace(problem, model=replace(problem.model, inference=wider.inference))
        search.prior = Prior.of(to_host(search.problem), search.trend is not None)


@program(mend=TOO_LARGE)
def _conditioned(models: Model, traces: Traces | None, data: Data, *, count: int) -> Fitted:
    def one(i: Any) -> Fitted:
        model = pinned_to(cast(take(models, i), data.y.dtype), traces)
        return unpinned(model._condition(data))

    return stacked_for(count, one, data)


def _mixture(models: Model, weights: Any, trend: Trend | None, data: Data) -> Mixture:
    """The posteriors of a stack of models, with this trend for their mean unless it is None."""
    models = cast(models if trend is None else replace(models, mean=trend), data.y.dtype)
    mode = suited(take(models, 0), data, predicts=True)
    models = replace(models, inference=_repeated(mode.inference, len(weights)))
    traces = record((mode,), data.X)
    found = _conditioned(models, traces, padded_data(mode, data), count=len(weights))
    # The member that went worst speaks for all: a failure has NaN for its jitter.
    take(to_host(found), np.argmax(to_host(found.state.jitter))).checked()
    mixture = Mixture(
        mode,
        found.state,
        mode._shape or data.y.shape[1:],
        _slots=slots_of(data.X),
        _trend=found.trend,
        models=to_device(models),
        weights=to_device(weights.astype(data.y.dtype)),
    )
    return replace(mixture, _traces=traces)


@noting_model
@follows_data
def infer(
    model: Model,
    /,
    X: Any,
    y: Any,
    *,
    y_variance: Any = None,
    where: Any = None,
    given: Any = None,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    frozen: Frozen = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
    log_prior: Callable[[Any], Any] | None = None,
    objective: Callable[..., Any] | None = None,
    key: PRNGKeyArray | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
) -> Mixture:
    """The posterior given the data, with the hyperparameters and the mean integrated out.

    It finds the most probable model as `fit` does, weighs others around it, and conditions up to 64
    of them. So intervals allow for what few rows leave unknown. With many rows it keeps four, or
    one. It needs no key, and gives the same result each time. It does not run under `jit`, `vmap`
    or `grad`, but predictions from its result do.

    The arguments are those of `fit`, with these meanings.

    Args:
        model: A `GP`, `MultiOutputGP` or `LatentGP`. Its values start the search, and centre
            the prior of a positive number that has no scale in the data, such as a period.
        frozen: What to take as known.
        bounds: Limits, at which the prior is cut off.
        log_prior: The log density of the model's parameters, in natural units. It replaces the weak
            priors that are otherwise taken from the data's scales.
        objective: What stands in for the log marginal likelihood.
        optimizer: It trains the model first, with any inducing points. Unless one model is enough,
            the search then goes on from there, on all the rows at once.

    Raises:
        ConvergenceError: The weights cannot be trusted.

    Example:
        ```python
        X = jnp.linspace(0, 10, 20)
        y = jnp.sin(X) + 0.3 * jax.random.normal(jax.random.key(0), (20,))
        posterior = jk.infer(jk.GP(jk.RBF(), jk.ConstantMean()), X, y)
        lower, upper = jk.predict(posterior, [2.5, 11.0]).interval(0.95)
        ```
    """
    require_model(model)
    if not on_host(model, rows := Arrays(X, y, y_variance, where, given)):
        raise ValueError(
            "infer chooses its effort from the data, so it does not run under jit, vmap or grad. "
            "Call it outside, and predict inside; or use fit and condition, which do."
        )
    options: dict[str, Any] = {
        "frozen": frozen,
        "bounds": bounds,
        "log_prior": log_prior,
        "objective": objective,
    }
    search = _Search(options, optimizer is not None)

    def searched(model: Model, **how: Any) -> FitResult:
        return fitted_by(search, model, rows, key=key, progress=progress, **options, **how)

    def with_data(found: FitResult) -> tuple[Model, Data, Schema]:
        model, arrays, schema = read_data(found.model, rows)
        return model, checked_problem(model, arrays)[1], schema

    found = searched(model, optimizer=optimizer, steps=steps, batch_size=batch_size)
    mode, data, schema = with_data(found)
    if (count := _count_at(mode, data, frozen)) > 1 and optimizer is not None:
        options["frozen"] = _and_inference(mode, frozen)
        found, steps = searched(mode), None
        mode = with_data(found)[0]
    warned(found, steps)
    with np.errstate(all="ignore"), threads_for(len(data.X)):
        models, weights = (
            _members(search, mode, count, progress)
            if count > 1
            else (_repeated(mode, 1), np.ones(1))
        )
        mixture = _mixture(models, weights, _as_trend(mode, data, **options), data)
    return replace(mixture, model=cast(mode, data.y.dtype), _schema=schema.having(rows=data.rows))


@follows_data
def most_probable(model: Model, X: Any, y: Any) -> Model:
    """The model that maximises the evidence times the weak priors of `infer`."""

    def search(problem: Problem, key: Any, **options: Any) -> lbfgs.Path:
        with np.errstate(all="ignore"):
            prior = Prior.of(to_host(problem), flat_mean=True)
        return from_starts(problem, key, tilted=prior.added_to, **options)

    return warned(fitted_by(search, model, Arrays(X, y, None, None))).model

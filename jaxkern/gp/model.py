"""What a model provides to the verbs. The checks are called outside `jit`, and the rest inside."""

import abc
import contextlib
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import namespace, on_host, to_host
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import concrete, float_dtype, require
from jaxkern.core.parameters import Frozen, Module, Scales, cast, hold, replace, trainable
from jaxkern.core.paths import describe
from jaxkern.covariance.matrices import dense, diagonal
from jaxkern.inference.base import AtRows, Evidence, Fitted, Inference
from jaxkern.inference.sites.base import Approximation, Latents
from jaxkern.inference.trend import is_identified
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.reading import labelled
from jaxkern.likelihoods.given import Given, Key, as_given, filled
from jaxkern.means import Mean, Trend, ZeroMean, mean_values
from jaxkern.observe.functionals import Rows, Slots, from_layout, laid_out, slots_of
from jaxkern.observe.kernels import Outputs, check_rows, over
from jaxkern.prediction import Prediction
from jaxkern.runtime.pinning import schema_field
from jaxkern.runtime.programs import program
from jaxkern.runtime.tiles import on_rows

M = TypeVar("M", bound="Model")
Unexplained = Callable[[Mean], Float[Array, "n p"]]


class Data(NamedTuple):
    """Checked rows. The entries of y for which `where` is false count for nothing.

    In those rows, what is given may be NaN.
    """

    X: Rows
    y: Float[Array, "n *p"]
    y_variance: Array | None = None
    where: Any = None
    given: Given = {}

    @property
    def rows(self) -> int | None:
        """How many rows count, unless that is traced."""
        kept = np.ones(len(self.X), bool) if self.where is None else concrete(self.where)
        return None if kept is None else int(kept.reshape(len(kept), -1).any(axis=1).sum())

    def filled(self) -> Self:
        """The same data, in which each gap has a y and keys that go together."""
        y, given = filled((self.y, self.given), self.where if self.given else None)
        return self._replace(y=y, given=given)


class Model(Module):
    """A Gaussian-process prior on f, and a way of observing it.

    Where f has p correlated outputs or latent functions, their covariance is Σ_q k_q(x, z)·B_q.
    Each of the user's rows then becomes a block of p rows for the inference method.
    """

    kernel: Kernel

    _readers: ClassVar[tuple[str, ...]] = ("kernel", "mean")

    if TYPE_CHECKING:  # each model places these fields among its own

        @property
        def mean(self) -> Mean: ...

        @property
        def inference(self) -> Any: ...

        @property
        def _schema(self) -> Schema: ...

    else:  # mypy would take it for an argument of the constructors
        _schema: Schema = schema_field()

    def __repr__(self) -> str:
        return describe(labelled(self, self._schema.names))

    def _check(self) -> None:
        # The model may next be seen under a trace. A kernel that the method refuses can wait.
        with contextlib.suppress(ValueError):
            object.__setattr__(self, "inference", sized(self).inference)

    @property
    def _shape(self) -> tuple[int, ...]:
        """`(p,)`, or `()` for one function, whose outputs are independent."""
        return ()

    @property
    def _kernels(self) -> tuple[Kernel, ...]:
        """Each k_q."""
        return (self.kernel,)

    def _matrices(self, dtype: Any) -> Float[Array, "q p p"]:
        """Each B_q, if there is a `_shape`."""
        raise NotImplementedError

    @property
    def _mean(self) -> Mean:
        """The one function that gives all of the mean."""
        return self.mean

    def _exercise(self, X: Array) -> None:
        """Run all the code in this model, as a program would on these rows."""
        for kernel in self._kernels:
            kernel._exercise(kernel.check_inputs(X))
        jax.vmap(self.mean._row if isinstance(self.mean, Trend) else self._mean)(X)

    def _check_rows(self, X: Any, name: str = "X") -> Rows:
        """The user's points or observations, checked."""
        return check_rows(self.kernel, X, name, groups=True)

    @abc.abstractmethod
    def _check_targets(
        self, X: Rows, y: Any, y_variance: Any, where: Any, given: Any = None
    ) -> Data:
        """The user's data as checked arrays, given checked rows."""

    def _as_numbers(self, y: Any) -> Any:
        """A user's y, unchecked, with codes in place of any labels that the model reads."""
        return y

    @property
    @abc.abstractmethod
    def _keys_taken(self) -> tuple[dict[str, Key], str]:
        """The keys of `given=`, and the name of what reads them."""

    def _check_given(self, X: Rows, given: Any, where: Any, *, is_new: bool = False) -> Given:
        """What the user has given for these rows, or for new ones, as checked arrays."""
        return as_given(given, *self._keys_taken, len(X), float_dtype(X), where, is_new)

    @abc.abstractmethod
    def _check_problem(self, data: Data) -> None:
        """Refuse checked data that this model, which is pinned, cannot take."""

    @abc.abstractmethod
    def _check_new_noise(self, X: Rows, y_variance: Any) -> Array | None:
        """The known noise of new observations at these rows, checked."""

    def _restricted(self, indices: tuple[int, ...]) -> Self:
        """The model of some parts of its kernel, which is a sum."""
        kept = tuple(self.kernel.kernels[i] for i in indices)  # type: ignore[attr-defined]
        return replace(
            self, kernel=kept[0] if len(kept) == 1 else replace(self.kernel, kernels=kept)
        )

    @abc.abstractmethod
    def _evidence(self, data: Data, hint: Any = None) -> Evidence:
        """The log marginal likelihood, which the hint of a similar model may find sooner."""

    def _first_hint(self, data: Data) -> Any:
        """Something like an evidence's `_hint`, that says nothing. None if there will be none."""

    @abc.abstractmethod
    def _latents(self, data: Data) -> Latents:
        """The problem as a sum over rows, as approximations and batches see it."""

    @abc.abstractmethod
    def _condition(self, data: Data) -> Fitted:
        """The posterior of f − m."""

    @abc.abstractmethod
    def _leave_one_out(self, data: Data) -> Prediction:
        """The distribution of each observation, given the others."""

    @abc.abstractmethod
    def _observe(
        self, latent: Prediction, X: Rows, y_variance: Array | None, given: Given
    ) -> Prediction:
        """The distribution of an observation, from that of f."""

    def _sample_prior(self, key: PRNGKeyArray, X: Rows, count: int, p: int) -> Array:
        """Joint draws of f − m, with p columns for each of a method's rows."""
        return self.inference._sample_prior(key, *view(self, X), count, p)

    @abc.abstractmethod
    def _sketched(self, data: Data) -> tuple[Self, Data] | None:
        """A problem with the same leaves and about the same optima, which costs far less."""

    @abc.abstractmethod
    def _rough(self, data: Data) -> tuple[Array, Float[Array, "n p"]]:
        """Plain points and rough values of f there, from which `fit` takes its scales."""

    def _trained(self, frozen: Frozen, data: Data) -> tuple[bool, ...]:
        """For each leaf, whether `fit` moves it."""
        return trainable(self, frozen)

    def _spreads(self, spreads: Float[Array, " p"]) -> Any:
        """For each leaf, the spreads of those columns of `_rough` that it is about."""
        return jax.tree.map(lambda _: spreads, self)

    @abc.abstractmethod
    def _start_on(self, data: Data, scales: Scales, left_by: Unexplained) -> Self:
        """`_start`: the mean first, and then a kernel with the variance that the mean leaves."""


def rows_each(model: Model) -> int:
    """How many of a method's rows each of the user's becomes."""
    return math.prod(model._shape)


def view(model: Model, X: Rows, slots: Slots | None = None) -> tuple[Any, Array]:
    """The kernel and the array that an inference method sees, in a layout with room for X."""
    slots = slots_of(X) if slots is None else slots
    kernels, rows = tuple(over(k, X.shape[1], slots) for k in model._kernels), laid_out(X, slots)
    if not model._shape:
        return kernels[0], rows
    kernel = Outputs(kernels, model._matrices(float_dtype(X)))
    return kernel, kernel.each_output(rows)


def unviewed(model: Model, rows: Array, slots: Slots) -> Rows:
    """The inverse of `view`."""
    p = rows_each(model)
    return from_layout(rows[..., ::p, :-p] if model._shape else rows, slots)


def known_mean(model: Model, X: Rows, shape: tuple[int, ...]) -> Array:
    """m at the rows. A `Trend` is not known, and counts as zero."""
    return mean_values(ZeroMean() if isinstance(model.mean, Trend) else model._mean, X, shape)


def design(model: Model, X: Rows) -> Float[Array, "rows q"] | None:
    """A `Trend`'s basis at each of a method's rows, or None."""
    if not isinstance(model.mean, Trend):
        return None
    return jnp.kron(model.mean._design(X), jnp.eye(rows_each(model), dtype=float_dtype(X)))


def prior_at(model: Model, X: Rows) -> AtRows:
    """The prior of f at the rows, in the form of a posterior's `_at`."""
    kernel, rows = view(model, X)
    mean = mean_values(model._mean, X, (len(X), *model._shape) if model._shape else None)

    def sample(key: PRNGKeyArray, count: int) -> Array:
        draws = model._sample_prior(key, X, count, mean.size // len(rows))
        return mean + draws.reshape(count, *mean.shape)

    return AtRows(lambda: (mean, diagonal(kernel, rows)), lambda: dense(kernel, rows), sample)


def sized(model: M) -> M:
    """The model, with room in its method for the values that its kernel has now."""
    method = model.inference._sized(model._kernels[0])
    return model if method is model.inference else replace(model, inference=method)


def prepared(model: M, X: Rows) -> M:
    """The model with the work done that every step of `fit` would repeat."""
    method = model.inference
    inner = method.method if isinstance(method, Approximation) else method
    if type(inner)._prepare is Inference._prepare:
        return model
    found = inner._prepare(*view(model, X))
    if type(found) is not type(inner):
        raise ValueError(
            f"{type(inner).__name__}._prepare returned {found!r}, but must return a method of its "
            "own class."
        )
    return replace(
        model, inference=hold(found if inner is method else replace(method, method=found))
    )


def unexplained(mean: Mean, X: Array, y: Float[Array, "n p"]) -> Unexplained:
    """What a start of this mean leaves of rough targets. A `Trend` is fitted, once."""
    if not isinstance(mean, Trend):
        return lambda started: y - on_rows(_mean_values, started, X, outputs=y.shape[1])
    H = on_rows(_design, mean, X)
    Q = namespace(H, y).linalg.qr(H)[0]
    residual = y - Q @ (Q.T @ y)
    return lambda _: residual


def determining_rows(model: Model, data: Data) -> np.ndarray:
    """On the host, some rows that determine a `Trend`'s coefficients, however rare its terms."""
    if not isinstance(model.mean, Trend):
        return np.zeros(0, int)
    H = to_host(_design(model.mean, data.X)).T * (1 if data.where is None else to_host(data.where))
    return scipy.linalg.qr(H, mode="r", pivoting=True)[1][: len(H)]


def require_identified(model: Model, data: Data) -> None:
    """Refuse a `Trend` whose coefficients the rows do not determine."""
    if not isinstance(model.mean, Trend) or not on_host(model, data):
        return
    H, where = to_host((_design(model.mean, data.X), data.where))
    for rows in [H] if where is None else (H[kept] for kept in where.reshape(len(H), -1).T):
        require(rows, np.isfinite, "Trend's basis", "finite")
        if len(rows) < H.shape[1] or not is_identified(np.linalg.qr(rows, mode="r")):
            names = model.mean._names(model._schema.columns)
            if absent := [name for name, h in zip(names, rows.T, strict=False) if not h.any()]:
                raise ValueError(
                    f"Trend's term {absent[0]!r} is zero in all {len(rows)} rows, so the data do "
                    "not determine its coefficient. Drop that column, or that category from its "
                    "dtype."
                )
            raise ValueError(
                f"Trend's basis has {H.shape[1]} columns, which are collinear on these {len(rows)} "
                "rows, so the data do not determine its coefficients. Drop a column, or centre X. "
                "Derivatives alone say nothing of a constant."
            )


@program
def _mean_values(mean: Mean, X: Array, *, outputs: int) -> Array:
    return mean_values(mean, X, (len(X), outputs))


@program
def _design(mean: Trend, X: Rows) -> Array:
    return cast(mean, float_dtype(X))._design(X)

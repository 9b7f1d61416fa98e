"""scikit-learn estimators, as thin adapters. They need the `sklearn` extra.

They read frames as `jaxkern.fit` does, return NumPy arrays, and compute in float64 whatever JAX's
64-bit setting. A grid search reaches the fields of a part, as in `kernel__lengthscale`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import base
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from jaxkern.core.columns import NUMBERS
from jaxkern.core.dates import DATES, DURATIONS
from jaxkern.core.errors import ConvergenceError
from jaxkern.core.frames import Schema, is_frame, require_same_rows, split
from jaxkern.core.inputs import as_array, as_nonnegative, as_rows, unmasked
from jaxkern.core.parameters import Module, Scales, replace
from jaxkern.fitting.fit import fit
from jaxkern.fitting.infer import infer, most_probable
from jaxkern.function import evaluate
from jaxkern.gp.latent import LatentGP
from jaxkern.gp.mixture import mean_at_rows
from jaxkern.gp.posterior import Posterior
from jaxkern.gp.reading import read_inputs
from jaxkern.gp.regression import GP
from jaxkern.gp.verbs import condition, predict
from jaxkern.inference.exact import Exact
from jaxkern.inference.sites.variational import Variational
from jaxkern.kernels.automatic import kernel_for
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.reading import read_for
from jaxkern.kernels.stationary import RBF
from jaxkern.likelihoods.labels import Bernoulli, Softmax
from jaxkern.means import ConstantMean, Trend, ZeroMean
from jaxkern.rkhs.pca import kernel_pca
from jaxkern.rkhs.ridge import check_regression, dense_ridge
from jaxkern.rkhs.statement import check_scalar
from jaxkern.rkhs.svm import svm
from jaxkern.runtime.float64 import enable_x64
from jaxkern.runtime.pinning import remembering

__all__ = ["SVC", "GPClassifier", "GPRegressor", "KernelPCA", "KernelRidge"]


def _in_float64(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with enable_x64(True):
            return method(*args, **kwargs)

    return wrapped


def _numpy(tree: Any) -> Any:
    """NumPy leaves, which stay float64 when they are unpickled with JAX's 64-bit mode off."""
    return jax.tree.map(np.array, tree)


def _as_weights(weights: Any, n: int) -> np.ndarray:
    weights = np.asarray(as_nonnegative(1 if weights is None else weights, "sample_weight", float))
    if weights.shape not in ((), (n,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, but must have shape ({n},).")
    if not weights.any():
        raise ValueError("sample_weight is zero for all rows, but some weight must be positive.")
    return np.broadcast_to(weights, n)


class _Output(Module):
    """One output's share of a mean that may have a value for each."""

    mean: Any
    index: int

    _readers: ClassVar[tuple[str, ...]] = ("mean",)

    def __call__(self, x: Any) -> Any:
        values = jnp.ravel(jnp.asarray(self.mean(x)))
        return values[self.index if len(values) > 1 else 0]

    def _start(self, scales: Scales) -> Self:
        return self  # a mean's own start would need all the outputs


def _with_field(node: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(node, tuple) and name.isdigit() and int(name) < len(node):
        return tuple(
            _with_field(p, rest, value) if i == int(name) else p for i, p in enumerate(node)
        )
    if not dataclasses.is_dataclass(node) or not hasattr(node, name):
        raise ValueError(f"Invalid parameter {name!r} for {node!r}.")
    return dataclasses.replace(node, **{name: _with_field(getattr(node, name), rest, value)})  # type: ignore[type-var]


def _is_table(X: Any) -> bool:
    """Whether X is for jaxkern's reader: scikit-learn's knows neither text nor dates."""
    return is_frame(X) or any(cells.column.kind in (DATES, DURATIONS) for cells in split(X))


class _Estimator(base.BaseEstimator):
    kernel: Kernel | None

    # What None stands for in each part, when a search sets one of its fields.
    _defaults: ClassVar[dict[str, Callable[[], Any]]] = {"kernel": RBF}

    def _part(self, name: str) -> Any:
        given = getattr(self, name)
        return self._defaults[name]() if given is None else given

    def _validated(self, X: Any, y: Any = "no_validation", **options: Any) -> tuple[Any, Any]:
        """scikit-learn's checks of training data. A table is left for `read_for`."""
        require_same_rows(X=X, y=y)
        X, y = unmasked(X), unmasked(y)  # it would take the values under a mask for data
        if not _is_table(X):
            found = validate_data(self, X, y, dtype=np.float64, **options)
            return (found, None) if isinstance(y, str) else found
        if not isinstance(y, str):
            y = validate_data(self, y=as_array(y, "y") if is_frame(y) else y, **options)
            check_consistent_length(X, y)
        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = len(columns := split(X))
        if is_frame(X) and all(isinstance(name, str) for name in getattr(X, "columns", [None])):
            # Older releases of scikit-learn do not see the names of polars 2.
            self.feature_names_in_ = np.array([cells.name or "" for cells in columns], object)
        return X, y

    def _read(self, parts: Any, X: Any) -> tuple[Any, np.ndarray]:
        """Some parts, ready for the columns of X, and its numbers."""
        parts, X, self._schema = read_for(parts, X)
        return parts, np.asarray(as_rows(X), np.float64)

    def _read_model(self, model: Any, X: Any) -> tuple[Any, np.ndarray]:
        model, X, self._schema = read_inputs(model, X)
        return model, np.asarray(as_rows(X), np.float64)

    def _kept(self, result: Any) -> Any:
        """A function or a posterior, which reads frames as the estimator does."""
        return _numpy(remembering(result, result._schema.having(columns=self._schema.columns)))

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        schema: Schema = self._schema
        if _is_table(X) or any(column.kind != NUMBERS for column in schema.columns or ()):
            return np.asarray(as_rows(schema.numbers(X)), np.float64)
        X = validate_data(self, unmasked(X), dtype=np.float64, reset=False)
        if 0 < len(schema.names) < X.shape[1] and hasattr(self, "feature_names_in_"):
            X = X[:, np.isin(self.feature_names_in_, np.array(schema.names, object))]
        return X

    def _labelled(self, X: Any, y: Any) -> tuple[Any, np.ndarray]:
        X, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has one class, {self.classes_[0]}, but needs two or more.")
        return X, codes

    @_in_float64
    def set_params(self, **params: Any) -> Self:
        """Set arguments, and fields of a part as `kernel__kernels__0__lengthscale`."""
        nested = tuple(f"{part}__" for part in self._defaults)
        fields = {name: params.pop(name) for name in list(params) if name.startswith(nested)}
        super().set_params(**params)
        for name, value in fields.items():
            part, *path = name.split("__")
            setattr(self, part, _with_field(self._part(part), path, value))
        return self


def _cross_validated(gp: GP, X: np.ndarray, y: np.ndarray) -> Posterior:
    """That of `fit`, with the further noise that best predicts rows which a fit has not seen.

    Many hyperparameters on few rows take some of the noise for signal.
    """

    def noisier(gp: GP, extra: float, where: Any = None) -> Posterior:
        return condition(replace(gp, noise_variance=gp.noise_variance + extra), X, y, where=where)

    extras, folds = y.var() * np.r_[0, np.geomspace(1e-4, 1, 25)], np.arange(len(y)) % 5
    scores = np.zeros(len(extras))
    for held in (folds == j for j in range(min(5, len(y))) if len(y) > 1):
        model = fit(gp, X, y, where=~held).model
        found = (predict(noisier(model, extra, ~held), X[held], noisy=True) for extra in extras)
        scores += [np.sum(prediction.log_density(y[held])) for prediction in found]
    return noisier(fit(gp, X, y).model, extras[np.argmax(scores)])


class GPRegressor(base.MultiOutputMixin, base.RegressorMixin, _Estimator):
    """Gaussian-process regression, by `infer`, so its standard deviations allow for the fit.

    Args:
        kernel: The kernel to start from. By default, `kernel_for(X)`.
        mean: The mean to start from. By default, a constant for each output.
        noise_variance: The noise variance to start from.
        inference: The inference method. By default, `Exact()`.
        optimize: Whether to learn the hyperparameters, or to `condition` on them as they are.

    Attributes:
        posteriors_: The posterior of each output, whose `.model` has the most probable values.
    """

    _defaults = {"kernel": RBF, "mean": ConstantMean, "inference": Exact}

    def __init__(
        self,
        kernel: Kernel | None = None,
        *,
        mean: Any = None,
        noise_variance: float = 1.0,
        inference: Any = None,
        optimize: bool = True,
    ):
        self.kernel, self.mean, self.noise_variance = kernel, mean, noise_variance
        self.inference, self.optimize = inference, optimize

    @property
    def posterior_(self) -> Posterior:
        """The `Posterior`, if there is one output."""
        if len(self.posteriors_) > 1:
            raise AttributeError("Each output has its own posterior: take it from posteriors_.")
        return self.posteriors_[0]

    def _mean(self, Y: np.ndarray, j: int) -> Any:
        if self.mean is None:
            return ConstantMean(Y[:, j].mean())
        if type(self.mean) is ConstantMean:  # which `infer` integrates exactly
            return ConstantMean(np.broadcast_to(self.mean.value, Y.shape[1])[j])
        is_own = Y.shape[1] == 1 or isinstance(self.mean, Trend)
        return self.mean if is_own else _Output(self.mean, j)

    def _posterior(self, gp: GP, X: np.ndarray, y: np.ndarray) -> Posterior:
        if not self.optimize:
            return condition(gp, X, y)
        try:
            return infer(gp, X, y)
        except ConvergenceError:  # as with a lengthscale for each of hundreds of columns
            if callable(self.noise_variance):  # which has no one number to raise
                raise
            return _cross_validated(gp, X, y)

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to targets of shape `(n,)` or `(n, p)`, each output in its own units."""
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        kernel = kernel_for(X) if self.kernel is None else self.kernel
        Y, posteriors = np.asarray(y, np.float64).reshape(len(y), -1), []
        for j, column in enumerate(Y.T):
            gp = GP(kernel, self._mean(Y, j), self.noise_variance, self._part("inference"))
            gp, rows = self._read_model(gp, X)
            posteriors.append(self._kept(self._posterior(gp, rows, column)))
        self.posteriors_ = posteriors
        return self

    @_in_float64
    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and on request the standard deviation or covariance of new observations."""
        if return_std and return_cov:
            raise ValueError("return_std and return_cov are both set; choose one.")
        X = self._rows(X)

        def one(posterior: Posterior) -> Any:
            if not (return_std or return_cov):
                return mean_at_rows(posterior, X)
            result = predict(posterior, X, noisy=True, full_covariance=return_cov)
            return result.mean, result.covariance if return_cov else result.std

        found = list(map(one, self.posteriors_))
        return _numpy(
            found[0] if len(found) == 1 else jax.tree.map(lambda *a: np.stack(a, -1), *found)
        )


class GPClassifier(base.ClassifierMixin, _Estimator):
    """Gaussian-process classification.

    Args:
        kernel: The kernel to start from. By default, `kernel_for(X)`.
        optimize: Whether to take the hyperparameters that are most probable under the priors of
            `infer`, or to use them as they are.
        inference: By default `Variational()`, which takes several classes in one `Softmax` model.
            `Laplace()`, or a method such as `StateSpace()`, sets each against the rest.

    Attributes:
        posteriors_: One `Posterior`; or one for each class that is set against the rest.
    """

    _defaults = {"kernel": RBF, "inference": Variational}

    def __init__(
        self, kernel: Kernel | None = None, *, optimize: bool = True, inference: Any = None
    ):
        self.kernel, self.optimize, self.inference = kernel, optimize, inference

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to labels of any type."""
        X, codes = self._labelled(X, y)
        count, inference = len(self.classes_), self._part("inference")
        is_joint = (
            count > 2
            and isinstance(inference, Variational)
            and inference._is_tiled(Softmax(count), False)
        )
        likelihood = Softmax(count) if is_joint else Bernoulli()
        tol = 1e-4 if is_joint else None  # finer than the quadrature of the probabilities
        kernel = kernel_for(X) if self.kernel is None else self.kernel
        given, X = self._read_model(LatentGP(kernel, likelihood, inference=inference, tol=tol), X)
        self.posteriors_ = []
        for labels in [codes] if is_joint or count == 2 else codes == np.arange(count)[:, None]:
            model = most_probable(given, X, labels) if self.optimize else given
            self.posteriors_.append(self._kept(condition(model, X, labels)))
        return self

    @_in_float64
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, of shape `(m, classes)`."""
        X = self._rows(X)
        P = np.column_stack([predict(each, X, noisy=True).mean for each in self.posteriors_])
        return np.hstack([1 - P, P]) if P.shape[1] == 1 else P / P.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = np.argmax(self.predict_proba(X), axis=1)
        return self.classes_[best]


class KernelRidge(base.MultiOutputMixin, base.RegressorMixin, _Estimator):
    """Kernel ridge regression, by `kernel_ridge`.

    Args:
        kernel: The kernel. By default, `RBF()`.
        ridge: What scikit-learn's own estimator calls `alpha`.
        mean: A mean whose parameters are fitted without penalty. By default, zero.

    Attributes:
        function_: The `KernelFunction`.
    """

    _defaults = {"kernel": RBF, "mean": ZeroMean}

    def __init__(self, kernel: Kernel | None = None, *, ridge: float = 1.0, mean: Any = None):
        self.kernel, self.ridge, self.mean = kernel, ridge, mean

    @_in_float64
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to targets of shape `(n,)` or `(n, p)`, with a weight on each squared error."""
        require_same_rows(X=X, sample_weight=sample_weight)
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        (kernel, mean), X = self._read((self._part("kernel"), self._part("mean")), X)
        weights = _as_weights(sample_weight, len(X))
        kept = weights > 0
        f, y, parts = check_regression(kernel, X[kept], y[kept], mean, None)
        ridges = np.asarray(check_scalar(self.ridge, "ridge")) / weights[kept]
        self.function_ = self._kept(dense_ridge(f, y, ridges, parts, throw=True))
        return self

    @_in_float64
    def predict(self, X: Any) -> np.ndarray:
        """The fitted function at each row."""
        X = self._rows(X)
        return _numpy(evaluate(self.function_, X))


class SVC(base.ClassifierMixin, _Estimator):
    """The support vector machine, by `svm`; with more than two classes, each pair of them votes.

    Args:
        kernel: The kernel. By default, `RBF()`.
        C: The cost of a margin violation.

    Attributes:
        functions_: A `KernelFunction` for each pair i < j of classes, positive for class j.
    """

    def __init__(self, kernel: Kernel | None = None, *, C: float = 1.0):
        self.kernel, self.C = kernel, C

    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.classes_)), 2))

    def _machine(self, kernel: Kernel, X: np.ndarray, codes: np.ndarray, costs: np.ndarray) -> Any:
        solve = functools.partial(svm, kernel, X, codes, C=costs)
        # scikit-learn expects a weight to equal repeated rows to seven digits. On few rows that
        # costs nothing, where rounding allows it.
        if len(X) <= 256 and (exact := solve(tol=1e-9, throw=False)).converged:
            return exact.value
        return solve().value

    @_in_float64
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to labels of any type. A row's weight multiplies its C, and at zero drops it."""
        require_same_rows(X=X, sample_weight=sample_weight)
        X, codes = self._labelled(X, y)
        kernel, X = self._read(self._part("kernel"), X)
        weights = _as_weights(sample_weight, len(X))
        costs, kept = np.asarray(self.C) * weights, weights > 0
        present, codes[kept] = np.unique(codes[kept], return_inverse=True)
        if len(present) < 2:
            raise ValueError("sample_weight is positive in one class only, but two are needed.")
        self.classes_ = self.classes_[present]
        self.functions_ = [
            self._kept(self._machine(kernel, X[rows], codes[rows], costs[rows]))
            for rows in (kept & np.isin(codes, pair) for pair in self._pairs())
        ]
        return self

    @_in_float64
    def decision_function(self, X: Any) -> np.ndarray:
        """The margin for two classes. Otherwise each class's votes, with ties split by margins."""
        X = self._rows(X)
        margins = np.stack([evaluate(f, X) for f in self.functions_], axis=1)
        if len(self.classes_) == 2:
            return margins[:, 0]
        first, second = np.eye(len(self.classes_))[np.transpose(self._pairs())]
        total = margins @ (second - first)
        return (margins > 0) @ second + (margins <= 0) @ first + total / (3 + 3 * np.abs(total))

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[
            (scores > 0).astype(int) if scores.ndim == 1 else scores.argmax(axis=1)
        ]


class KernelPCA(base.ClassNamePrefixFeaturesOutMixin, base.TransformerMixin, _Estimator):
    """Kernel principal components, by `kernel_pca`.

    Args:
        kernel: The kernel. By default, `RBF()`.
        n_components: How many components.

    Attributes:
        function_: The `KernelFunction`, with an output for each component.
    """

    def __init__(self, kernel: Kernel | None = None, *, n_components: int = 2):
        self.kernel, self.n_components = kernel, n_components

    @_in_float64
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components. `y` is ignored."""
        kernel, X = self._read(self._part("kernel"), self._validated(X, ensure_min_samples=2)[0])
        self.function_ = self._kept(kernel_pca(kernel, X, self.n_components))
        self._n_features_out = self.n_components
        return self

    @_in_float64
    def transform(self, X: Any) -> np.ndarray:
        """Project rows on the components."""
        X = self._rows(X)
        return _numpy(evaluate(self.function_, X))

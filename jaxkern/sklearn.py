"""scikit-learn estimators, as thin adapters. They need the `sklearn` extra.

They take and return NumPy arrays, and compute in float64 whatever JAX's 64-bit setting. A
`kernel` of None is `RBF()`, and a grid search reaches a kernel's fields as `kernel__lengthscale`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn import base
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxkern.fitting.api import fit
from jaxkern.function import evaluate
from jaxkern.gp.inference.exact import Exact
from jaxkern.gp.latent import LatentGP
from jaxkern.gp.regression import GP
from jaxkern.gp.verbs import condition, predict
from jaxkern.kernels.base import Kernel
from jaxkern.kernels.stationary import RBF
from jaxkern.likelihoods.bernoulli import Bernoulli
from jaxkern.means import ConstantMean, ZeroMean
from jaxkern.rkhs.estimators.classifier import svm
from jaxkern.rkhs.estimators.pca import kernel_pca
from jaxkern.rkhs.estimators.ridge import kernel_ridge

__all__ = ["SVC", "GPClassifier", "GPRegressor", "KernelPCA", "KernelRidge"]


def _in_float64(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return wrapped


def _numpy(tree: Any) -> Any:
    """NumPy leaves, which stay float64 when they are unpickled with JAX's 64-bit mode off."""
    return jax.tree.map(np.array, tree)


def _with_field(node: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    name, *rest = path
    if isinstance(node, tuple) and name.isdigit() and int(name) < len(node):
        return tuple(
            _with_field(p, rest, value) if i == int(name) else p for i, p in enumerate(node)
        )
    if not dataclasses.is_dataclass(node) or not hasattr(node, name):
        raise ValueError(f"Invalid parameter {name!r} for the kernel {node!r}.")
    return dataclasses.replace(node, **{name: _with_field(getattr(node, name), rest, value)})  # type: ignore[type-var]


class _Estimator(base.BaseEstimator):
    kernel: Kernel | None

    def _kernel(self) -> Kernel:
        return RBF() if self.kernel is None else self.kernel

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, dtype=np.float64, reset=False)

    def _labelled(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y has one class, {self.classes_[0]}, but needs two or more.")
        return X, codes

    @_in_float64
    def set_params(self, **params: Any) -> Self:
        """Set arguments, and fields of the kernel as `kernel__kernels__0__lengthscale`."""
        fields = {name: params.pop(name) for name in list(params) if name.startswith("kernel__")}
        super().set_params(**params)
        for name, value in fields.items():
            self.kernel = _with_field(self._kernel(), name.split("__")[1:], value)
        return self


class GPRegressor(base.MultiOutputMixin, base.RegressorMixin, _Estimator):
    """Gaussian-process regression, by `fit` and `condition`.

    Args:
        kernel: The kernel to start from.
        mean: The mean to start from. By default, a constant for each output.
        noise_variance: The noise variance to start from.
        inference: The inference method. By default, `Exact()`.
        optimize: Whether to fit the hyperparameters, or to use them as they are.

    Attributes:
        posterior_: The `Posterior`, whose `.model` has the fitted values.
    """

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

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to targets of shape `(n,)` or `(n, p)`."""
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        mean = ConstantMean(np.mean(y, axis=0, dtype=float)) if self.mean is None else self.mean
        gp = GP(self._kernel(), mean, self.noise_variance, self.inference or Exact())
        self.posterior_ = _numpy(condition(fit(gp, X, y).model if self.optimize else gp, X, y))
        return self

    @_in_float64
    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """The mean, and on request the standard deviation or covariance of new observations."""
        if return_std and return_cov:
            raise ValueError("return_std and return_cov are both set; choose one.")
        X = self._rows(X)
        if not (return_std or return_cov):
            return _numpy(evaluate(self.posterior_.mean_function, X))
        result = predict(self.posterior_, X, noisy=True, full_covariance=return_cov)
        return _numpy((result.mean, result.covariance if return_cov else result.std))


class GPClassifier(base.ClassifierMixin, _Estimator):
    """Gaussian-process classification by the Laplace approximation; each class against the rest.

    Args:
        kernel: The kernel to start from.
        optimize: Whether to fit the hyperparameters, or to use them as they are.

    Attributes:
        posteriors_: One `Posterior` for two classes, otherwise one for each class.
    """

    def __init__(self, kernel: Kernel | None = None, *, optimize: bool = True):
        self.kernel, self.optimize = kernel, optimize

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to labels of any type."""
        X, codes = self._labelled(X, y)
        given, self.posteriors_ = LatentGP(self._kernel(), Bernoulli()), []
        for code in [1] if len(self.classes_) == 2 else range(len(self.classes_)):
            model = fit(given, X, codes == code).model if self.optimize else given
            self.posteriors_.append(_numpy(condition(model, X, codes == code)))
        return self

    @_in_float64
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, of shape `(m, classes)`."""
        X = self._rows(X)
        P = np.stack([predict(each, X, noisy=True).mean for each in self.posteriors_], axis=1)
        return np.hstack([1 - P, P]) if P.shape[1] == 1 else P / P.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = np.argmax(self.predict_proba(X), axis=1)
        return self.classes_[best]


class KernelRidge(base.MultiOutputMixin, base.RegressorMixin, _Estimator):
    """Kernel ridge regression, by `kernel_ridge`.

    Args:
        kernel: The kernel.
        ridge: What scikit-learn's own estimator calls `alpha`.
        mean: A mean whose parameters are fitted without penalty. By default, zero.

    Attributes:
        function_: The `KernelFunction`.
    """

    def __init__(self, kernel: Kernel | None = None, *, ridge: float = 1.0, mean: Any = None):
        self.kernel, self.ridge, self.mean = kernel, ridge, mean

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to targets of shape `(n,)` or `(n, p)`."""
        X, y = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        mean = ZeroMean() if self.mean is None else self.mean
        self.function_ = _numpy(kernel_ridge(self._kernel(), X, y, self.ridge, mean=mean))
        return self

    @_in_float64
    def predict(self, X: Any) -> np.ndarray:
        """The fitted function at each row."""
        X = self._rows(X)
        return _numpy(evaluate(self.function_, X))


class SVC(base.ClassifierMixin, _Estimator):
    """The support vector machine, by `svm`; with more than two classes, each pair of them votes.

    Args:
        kernel: The kernel.
        C: The cost of a margin violation.

    Attributes:
        functions_: A `KernelFunction` for each pair i < j of classes, positive for class j.
    """

    def __init__(self, kernel: Kernel | None = None, *, C: float = 1.0):
        self.kernel, self.C = kernel, C

    def _pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.classes_)), 2))

    @_in_float64
    def fit(self, X: Any, y: Any) -> Self:
        """Fit to labels of any type."""
        X, codes = self._labelled(X, y)
        self.functions_ = [
            _numpy(svm(self._kernel(), X[rows], codes[rows], C=self.C).value)
            for rows in (np.isin(codes, pair) for pair in self._pairs())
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
        kernel: The kernel.
        n_components: How many components.

    Attributes:
        function_: The `KernelFunction`, with an output for each component.
    """

    def __init__(self, kernel: Kernel | None = None, *, n_components: int = 2):
        self.kernel, self.n_components = kernel, n_components

    @_in_float64
    def fit(self, X: Any, y: Any = None) -> Self:
        """Find the components. `y` is ignored."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        self.function_ = _numpy(kernel_pca(self._kernel(), X, self.n_components))
        self._n_features_out = self.n_components
        return self

    @_in_float64
    def transform(self, X: Any) -> np.ndarray:
        """Project rows on the components."""
        X = self._rows(X)
        return _numpy(evaluate(self.function_, X))

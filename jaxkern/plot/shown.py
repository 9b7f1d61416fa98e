"""What a picture shows at each row: f, an observation, or the mean of y given f."""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxkern.core.inputs import as_count, as_numbers
from jaxkern.core.parameters import replace
from jaxkern.gp.latent import LatentGP
from jaxkern.gp.posterior import warn_of_prior
from jaxkern.gp.verbs import predict
from jaxkern.likelihoods.base import Likelihood, from_field
from jaxkern.likelihoods.given import as_dict
from jaxkern.likelihoods.observed import Moments
from jaxkern.plot.axes import one_output
from jaxkern.prediction import Prediction


class _MeanOf(Likelihood):
    """An observation that is exactly E(y | f), so that predictions of it are of a rate itself.

    Attributes:
        likelihood: That of y.
        output: The class, if the mean is a probability for each.
    """

    likelihood: Likelihood
    output: int | None = eqx.field(static=True)

    n_latent = from_field("likelihood", "n_latent")
    _name = from_field("likelihood", "_name")
    _keys_read = from_field("likelihood", "_keys_read")
    _parts = from_field("likelihood", "_parts")
    _exercise = from_field("likelihood", "_exercise")

    def log_density(self, y: Array, f: Array, **given: Any) -> Array:
        raise TypeError("The mean of y given f has no density.")

    def _mean(self, f: Array, given: Any) -> Array:
        if (moments := self.likelihood._conditional_moments(f, **given)) is None:
            raise ValueError(
                f"scale='y' shows the mean of y given f, but {self._name} does not define "
                "_conditional_moments(f)."
            )
        means = jnp.ravel(moments[0])
        if self.output is None and len(means) > 1 or (self.output or 0) >= len(means):
            raise ValueError(
                f"output is {self.output}, but must choose one of the {len(means)} means of y "
                f"under {self._name}, counted from 0."
            )
        return means[self.output or 0]

    def _conditional_moments(self, f: Array, **given: Any) -> tuple[Array, Array]:
        return self._mean(f, given), jnp.zeros((), f.dtype)

    def _cdf(self, y: Array, f: Array, **given: Any) -> Array:
        return (self._mean(f, given) <= y).astype(y.dtype)

    def _moments(self, latent: Prediction, /, **given: Any) -> Moments:
        (_, variance, _), (mean, _, _) = (
            super()._moments(latent, **given),  # type: ignore[misc]
            self.likelihood._moments(latent, **given),  # type: ignore[misc]
        )
        return mean.reshape(len(mean), -1)[:, self.output or 0], variance.ravel(), None


def chance_label(threshold: Any) -> str:
    """The name of the probability of exceeding it."""
    return f"probability above {float(threshold):g}"


class Shown(NamedTuple):
    """A prediction, and which of its outputs to show."""

    prediction: Any
    output: int | None

    @classmethod
    def of(cls, source: Any, X: Any, noisy: bool, scale: str, given: Any, output: Any) -> Self:
        """That which the arguments of `band` or `surface` ask for."""
        if scale not in ("f", "y"):
            raise ValueError(f"scale is {scale!r}, but must be 'f' or 'y'.")
        model, given = getattr(source, "model", source), as_dict(given)
        if noisy or scale == "f" or not isinstance(model, LatentGP):
            return cls(predict(source, X, noisy=noisy, given=given), output)
        output = None if output is None else as_count(output, "output", 0)

        def of_mean(node: Any) -> Any:
            if not isinstance(node, LatentGP):
                return node
            return replace(node, likelihood=_MeanOf(node.likelihood, output))

        warn_of_prior(source)
        source = jax.tree.map(of_mean, source, is_leaf=lambda node: isinstance(node, LatentGP))
        unit = {"trials": 1} if "trials" in model.likelihood._keys_read else {}
        return cls(predict(source, X, noisy=True, given=unit | given), None)

    def _chosen(self, values: Any) -> np.ndarray:
        return one_output(values, self.output, "The prediction")

    def statistic(self, name: str) -> np.ndarray:
        """The mean or the std."""
        return self._chosen(getattr(self.prediction, name))

    def band(self, level: float) -> tuple[np.ndarray, ...]:
        """The mean, and the ends of a central interval."""
        return self.statistic("mean"), *map(self._chosen, self.prediction.interval(level))

    def above(self, threshold: Any) -> np.ndarray:
        """The probability of exceeding a threshold."""
        if (threshold := as_numbers(threshold, "above")).ndim:
            raise ValueError(f"above has shape {threshold.shape}, but must be one number.")
        return self._chosen(self.prediction._above(float(threshold)))

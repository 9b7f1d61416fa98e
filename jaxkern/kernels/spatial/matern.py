"""The Matérn kernel of any smoothness."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.inputs import concrete
from jaxkern.kernels.derived.spectra import Frequencies, scale_mixture
from jaxkern.kernels.stationary import Radial
from jaxkern.numerics.bessel import matern_correlation
from jaxkern.numerics.uniforms import Source
from jaxkern.parameters import Parameter, scalar


class Matern(Radial):
    """variance · 2¹⁻ᵛ aᵛ Kᵥ(a) / Γ(ν), with a = √(2ν)·r, for any ν > 0, which `fit` trains.

    Its draws have ⌈ν⌉ − 1 derivatives. At ν = ½, 3/2 and 5/2 it equals `Matern12`, `Matern32` and
    `Matern52`, which are faster, and as ν grows it tends to `RBF`.

    Example:
        ```python
        K = jk.gram(jk.Matern(lengthscale=2.0, nu=0.8), [0.0, 1.0, 2.0])
        ```
    """

    nu: Parameter = scalar(1.5)

    @property
    def _smoothness(self) -> Any:  # type: ignore[override]
        nu = concrete(self.nu)
        return jnp.ceil(jax.lax.stop_gradient(self.nu)) - 1 if nu is None else math.ceil(nu) - 1

    def _profile(self, r2: Array) -> Array:
        return matern_correlation(r2, self.nu)

    def _diagonal(self, F: Array) -> Array:
        return super()._diagonal(F) + 0 * self.nu  # which carries a NaN

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        return self._in_units(scale_mixture(source, d, self.nu, -0.5))

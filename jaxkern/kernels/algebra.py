"""Sums, products, scalings, powers and exponentials of kernels."""

import abc
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.arrays import is_traced, namespace
from jaxkern.core.inputs import as_count
from jaxkern.core.parameters import Parameter, Scales, replace, scalar
from jaxkern.kernels.base import Kernel, require_kernel, with_variance
from jaxkern.kernels.chains import Chain, multiplied
from jaxkern.kernels.spectra import Frequencies, Source, Term, of_product
from jaxkern.runtime.loops import select


class _Combination(Kernel):
    kernels: tuple[Kernel, ...]

    _readers: ClassVar[tuple[str, ...]] = ("kernels",)

    def __post_init__(self) -> None:
        parts: list[Kernel] = []
        for part in self.kernels:
            require_kernel(part, f"A part of a {type(self).__name__}")
            parts += part.kernels if type(part) is type(self) else [part]
        if not parts:
            raise ValueError(f"A {type(self).__name__} needs at least one kernel, but got none.")
        self.kernels = tuple(parts)

    @abc.abstractmethod
    def _combine(self, a: Array, b: Array) -> Array: ...

    def __call__(self, x: Array, z: Array) -> Array:
        return functools.reduce(self._combine, (k(x, z) for k in self.kernels))

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Every part checks the inputs. They stay integers only if all parts keep them so."""
        results = [k.check_inputs(X, name) for k in self.kernels]
        return max(results, key=lambda rows: jnp.issubdtype(rows.dtype, jnp.floating))

    def _features(self, X: Array) -> Any:
        return tuple(k._features(k.check_inputs(X)) for k in self.kernels)

    def _block(self, F: Any, G: Any) -> Array:
        blocks = (k._block(f, g) for k, f, g in zip(self.kernels, F, G, strict=True))
        return functools.reduce(self._combine, blocks)

    def _diagonal(self, F: Any) -> Array:
        diagonals = (k._diagonal(f) for k, f in zip(self.kernels, F, strict=True))
        return functools.reduce(self._combine, diagonals)

    def _without_aliases(self, X: Array) -> Self:
        return replace(self, kernels=tuple(k._without_aliases(X) for k in self.kernels))

    @property
    def _smoothness(self) -> Any:  # type: ignore[override]
        finite = [k._smoothness for k in self.kernels if k._smoothness is not None]
        return jnp.min(jnp.asarray(finite)) if is_traced(finite) else min(finite, default=None)

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return functools.reduce(operator.or_, (k._coordinates(X, names) for k in self.kernels))

    def _smoothness_along(self, d: int) -> Array:
        parts = [k._smoothness_along(d) for k in self.kernels]
        return namespace(*parts).stack(parts).min(axis=0)


class Sum(_Combination):
    """`k1 + k2`. Its `.kernels` is the flat tuple of the parts."""

    def _combine(self, a: Array, b: Array) -> Array:
        return a + b

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        parts = [part._spectrum(source, d) for part in self.kernels]
        chosen = source.turns(len(parts)), jnp.arange(source.count)
        omega, amplitude = (jnp.stack(values)[chosen] for values in zip(*parts, strict=True))
        return omega, len(parts) ** 0.5 * amplitude

    def _terms(self, X: Array) -> list[Term]:
        return [term for part in self.kernels for term in part._terms(X)]

    def _markov(self) -> list[Chain]:
        return [chain for part in self.kernels for chain in part._markov()]

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        first, *others = (part._grouped_by(columns) for part in self.kernels)
        return [column for column in first if all(column in own for own in others)]

    def _integrals(self, centers: Array, a: Array, b: Array) -> Array:
        return functools.reduce(jnp.add, (k._integrals(centers, a, b) for k in self.kernels))

    def _double_integral(self, first: Array, second: Array) -> Array:
        return functools.reduce(jnp.add, (k._double_integral(first, second) for k in self.kernels))

    def _start(self, scales: Scales) -> Self:
        share = scales._replace(variance=scales.variance / len(self.kernels))
        parts = []
        for i, part in enumerate(self.kernels):
            # Parts of one kind that started alike would stay alike, on a saddle point.
            twins = sum(earlier._name == part._name for earlier in self.kernels[:i])
            parts.append(part._start(share._replace(length=scales.length / 5**twins)))
        return replace(self, kernels=tuple(parts))


class Product(_Combination):
    """`k1 * k2`. Its `.kernels` is the flat tuple of the parts."""

    def _combine(self, a: Array, b: Array) -> Array:
        return a * b

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        return of_product(self.kernels, source, d)

    def _markov(self) -> list[Chain]:
        return multiplied([part._markov() for part in self.kernels])

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        return [column for part in self.kernels for column in part._grouped_by(columns)]

    def _start(self, scales: Scales) -> Self:
        return super()._start(scales._replace(variance=scales.variance ** (1 / len(self.kernels))))


class Wrapper(Kernel):
    """`_transform` of another kernel's value at the `_map` of each point."""

    kernel: Kernel

    def _check(self) -> None:
        require_kernel(self.kernel)

    def _map(self, X: Array) -> Array:
        return X

    def _transform(self, value: Array) -> Array:
        return value

    def __call__(self, x: Array, z: Array) -> Array:
        return self._transform(self.kernel(self._map(x[None])[0], self._map(z[None])[0]))

    def _features(self, X: Array) -> Any:
        return self.kernel._features(self.kernel.check_inputs(self._map(X)))

    def _block(self, F: Any, G: Any) -> Array:
        return self._transform(self.kernel._block(F, G))

    def _diagonal(self, F: Any) -> Array:
        return self._transform(self.kernel._diagonal(F))

    @property
    def _smoothness(self) -> int | None:  # type: ignore[override]
        return self.kernel._smoothness


class _Transformed(Wrapper):
    """A function of another kernel's value."""

    _readers: ClassVar[tuple[str, ...]] = ("kernel",)

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """The inner kernel's check."""
        return self.kernel.check_inputs(X, name)

    def _without_aliases(self, X: Array) -> Self:
        return replace(self, kernel=self.kernel._without_aliases(X))

    def _smoothness_along(self, d: int) -> Array:
        return self.kernel._smoothness_along(d)

    def _coordinates(self, X: Array, names: tuple[Hashable, ...]) -> dict[Hashable, Array]:
        return self.kernel._coordinates(X, names)

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        return self.kernel._grouped_by(columns)


class Scaled(_Transformed):
    """`c * k`, whose `.variance` c is trained."""

    variance: Parameter = scalar(units="y2")

    def _transform(self, value: Array) -> Array:
        return self.variance * value

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        omega, amplitude = self.kernel._spectrum(source, d)
        return omega, amplitude * jnp.sqrt(self.variance)

    def _terms(self, X: Array) -> list[Term]:
        return [Term(k, rows, self.variance * v) for k, rows, v in self.kernel._terms(X)]

    def _markov(self) -> list[Chain]:
        return multiplied([[Chain(self.variance)], self.kernel._markov()])

    def _integrals(self, centers: Array, a: Array, b: Array) -> Array:
        return self.variance * self.kernel._integrals(centers, a, b)

    def _double_integral(self, first: Array, second: Array) -> Array:
        return self.variance * self.kernel._double_integral(first, second)

    def _start(self, scales: Scales) -> Self:
        started = with_variance(super()._start(scales._replace(variance=1.0)), scales)
        # A second guess keeps the size that the inner kernel chose.
        usable = (scales.attempt > 2) & (scales.variance > 0)
        return replace(started, variance=select(usable, scales.variance, started.variance))


class Power(_Transformed):
    """`k ** p`, for a static positive integer p."""

    exponent: int = eqx.field(static=True, converter=lambda p: as_count(p, "The exponent"))

    def _transform(self, value: Array) -> Array:
        return value**self.exponent

    def _spectrum(self, source: Source, d: int) -> Frequencies:
        return of_product([self.kernel] * self.exponent, source, d)

    def _markov(self) -> list[Chain]:
        return multiplied([self.kernel._markov()] * self.exponent)

    def _start(self, scales: Scales) -> Self:
        return super()._start(scales._replace(variance=scales.variance ** (1 / self.exponent)))


class Exponentiated(_Transformed):
    """exp(k(x, z))."""

    def _transform(self, value: Array) -> Array:
        return jnp.exp(value)

    def _grouped_by(self, columns: Sequence[Any]) -> list[Any]:
        return []  # exp(0) ties the groups together

    def _start(self, scales: Scales) -> Self:
        return super()._start(scales._replace(variance=1.0))

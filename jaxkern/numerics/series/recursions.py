"""Recursions over a sequence of small matrices, each of which starts from zero.

A CPU takes the steps one by one. An accelerator composes them pairwise, in a logarithmic number
of rounds, because each kind of step is closed under composition.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.numerics.execution.tiles import count_rows


def times(*factors: Array) -> Array:
    """The product of stacks of small matrices, as elementwise work that XLA fuses."""

    def pair(a: Array, b: Array) -> Array:
        terms = (a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1]))
        return functools.reduce(jnp.add, terms)

    return functools.reduce(pair, factors)


def _one_by_one(step: Any, start: Array, steps: Any, reverse: bool = False) -> Array:
    return jax.lax.scan(lambda x, s: (step(x, s),) * 2, start, steps, reverse=reverse)[1]


def _by_doubling(compose: Any, steps: Any, reverse: bool = False) -> Any:
    """Each step composed with all those before it. Round j joins runs that are 2ʲ apart."""
    n = count_rows(steps)
    places = jnp.arange(n)[::-1] if reverse else jnp.arange(n)

    def join(runs: Any, distance: Array) -> tuple[Any, None]:
        earlier = jax.tree.map(lambda a: jnp.roll(a, -distance if reverse else distance, 0), runs)
        growing = (places >= distance)[:, None, None]
        return jax.tree.map(
            functools.partial(jnp.where, growing), compose(earlier, runs), runs
        ), None

    return jax.lax.scan(jax.checkpoint(join), steps, 2 ** jnp.arange((n - 1).bit_length()))[0]


def _affine(step: Any, F: Array, B: Array, reverse: bool) -> Array:
    def compose(first: Any, second: Any) -> Any:
        return times(second[0], first[0]), step(first[1], second)

    return jax.lax.platform_dependent(
        cpu=lambda: _one_by_one(step, jnp.zeros_like(B[0]), (F, B), reverse),
        default=lambda: _by_doubling(compose, (F, B), reverse)[1],
    )


def linear_recursion(
    F: Float[Array, "n d d"], B: Float[Array, "n d p"], *, reverse: bool = False
) -> Float[Array, "n d p"]:
    """xₜ = Fₜ xₜ₋₁ + Bₜ, or with xₜ₊₁ in `reverse`."""
    return _affine(lambda x, s: times(s[0], x) + s[1], F, B, reverse)


def quadratic_recursion(
    F: Float[Array, "n d d"], B: Float[Array, "n d d"], *, reverse: bool = False
) -> Float[Array, "n d d"]:
    """Xₜ = Fₜ Xₜ₋₁ Fₜᵀ + Bₜ, or with Xₜ₊₁ in `reverse`."""
    return _affine(lambda X, s: times(s[0], X, s[0].mT) + s[1], F, B, reverse)


def observe(P: Array, noise: Array, M: Array) -> Array:
    """(I − k e₀ᵀ) M, for the gain k of observing coordinate 0 of a state with covariance P.

    Row 0 is a product and not a difference, so that it keeps its digits as the noise vanishes.
    """
    noise = noise[..., None, None]
    precision = 1 / (P[..., :1, :1] + noise)
    kept = jnp.where(jnp.isinf(noise), 1, jnp.where(jnp.isinf(noise), 0, noise) * precision)
    first = jnp.arange(P.shape[-1])[:, None] == 0
    return jnp.where(first, kept * M, M - P[..., :, :1] * precision * M[..., :1, :])


def _observed_covariance(P: Array, noise: Array) -> Array:
    after = observe(P, noise, P)
    index = jnp.arange(P.shape[-1])
    return jnp.where(index[:, None] <= index, after, after.mT)


def riccati_recursion(
    A: Float[Array, "n d d"], Q: Float[Array, "n d d"], noise: Float[Array, " n"]
) -> Float[Array, "n d d"]:
    """Pₜ: the covariance Aₜ Pₜ₋₁ Aₜᵀ + Qₜ, after coordinate 0 is observed with the given noise."""

    def step(P: Array, s: Any) -> Array:
        return _observed_covariance(times(s[0], P, s[0].mT) + s[1], s[2])

    return jax.lax.platform_dependent(
        cpu=lambda: _one_by_one(step, jnp.zeros_like(Q[0]), (A, Q, noise)),
        default=lambda: _riccati_by_doubling(A, Q, noise),
    )


def _riccati_by_doubling(A: Array, Q: Array, noise: Array) -> Array:
    # Särkkä and García-Fernández (2021): a run of steps maps P to F (P⁻¹ + J)⁻¹ Fᵀ + C.
    def compose(first: Any, second: Any) -> Any:
        (F1, C1, J1), (F2, C2, J2) = first, second
        system = jnp.eye(A.shape[-1], dtype=A.dtype) + times(C1, J2)
        F, C = jnp.split(jnp.linalg.solve(system, jnp.concatenate([F1, C1], -1)), 2, axis=-1)
        return times(F2, F), times(F2, C, F2.mT) + C2, times(F1.mT, J2, F) + J1

    J = times(A[:, :1].mT, A[:, :1]) / (Q[:, :1, :1] + noise[:, None, None])
    steps = observe(Q, noise, A), _observed_covariance(Q, noise), J
    return _by_doubling(compose, steps)[1]

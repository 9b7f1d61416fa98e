"""What both filters do with their rows and their kernel."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxkern.kernels.algebra import Sum


def times_of(X: Array) -> Float[Array, " n"]:
    """The one column."""
    if X.shape[1] != 1:
        raise ValueError(
            f"X has shape {X.shape}, but StateSpace needs one input column. For several, use "
            "inference=Exact(), Vecchia(), Iterative() or Sparse(points)."
        )
    return X[:, 0]


def by_time(t: Array, noise: Array) -> Int[Array, " n"]:
    """The rows by time. Among ties the least noisy is first, which an accelerator's scan needs."""
    t, noise = jax.lax.stop_gradient((t, noise))
    rows = jnp.arange(len(t))
    rising = jnp.where(t[1:] == t[:-1], noise[1:] >= noise[:-1], t[1:] > t[:-1])
    return jax.lax.cond(
        rising.all(), lambda: rows, lambda: jax.lax.sort((t, noise, rows), 0, True, 2)[2]
    )


def unsort(values: Array, order: Array) -> Array:
    """The inverse of `values[order]`."""
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def among(parts: tuple[int, ...], kernel: Sum, indices: tuple[int, ...]) -> tuple[int, ...]:
    """Of the numbers of a sum's chains, those that belong to the kernels at `indices`."""
    owners = [i for i, part in enumerate(kernel.kernels) for _ in part._markov()]
    return tuple(part for part, owner in zip(parts, owners, strict=True) if owner in indices)

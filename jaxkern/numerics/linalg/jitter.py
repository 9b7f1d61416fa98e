"""The jitter of `jittered_cholesky`, for factorisations that are not one dense matrix."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.numerics.linalg.cholesky import jitter_cap, next_share


def least_jitter(holds: Callable[[Array], Array], scale: Float[Array, ""]) -> Float[Array, ""]:
    """The first jitter that `holds`: none, or tenfold steps. It is NaN if the cap fails too.

    Neither argument may carry a derivative.
    """
    info, cap = jnp.finfo(scale.dtype), jitter_cap(scale.dtype)
    scale = jnp.maximum(scale, info.tiny / info.eps)

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share = next_share(state[1])
        return holds(share * scale), share

    first = jnp.asarray(False), jnp.asarray(-1, scale.dtype)
    held, share = jax.lax.while_loop(lambda s: ~s[0] & (s[1] < cap), attempt, first)
    return jnp.where(held, share * scale, jnp.nan)

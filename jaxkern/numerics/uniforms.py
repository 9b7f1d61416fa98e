"""Many kinds of random numbers from one call of the generator, since each call compiles slowly."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray


@dataclasses.dataclass(frozen=True)
class Source:
    """Fresh random numbers at each call, in `count` rows."""

    count: int
    uniform: Callable[[int], Float[Array, "count k"]]  # k columns, strictly between 0 and 1

    def normal(self, k: int) -> Float[Array, "count k"]:
        """Standard normals, by Box and Muller's method."""
        return jnp.sqrt(-2 * jnp.log(self.uniform(k))) * jnp.cos(math.pi * self.uniform(k))

    def stratified(self) -> Float[Array, " count"]:
        """One uniform number from each of `count` equal parts of (0, 1)."""
        u = self.uniform(1)[:, 0]
        u = (jnp.arange(self.count, dtype=u.dtype) + u) / self.count
        return jnp.minimum(u, 1 - jnp.finfo(u.dtype).eps)

    def turns(self, choices: int) -> Int[Array, " count"]:
        """Choices in rotation, each of which is uniform."""
        return (jnp.arange(self.count) + (choices * self.uniform(1)[0]).astype(int)) % choices


def repeat(
    fn: Callable[[Source], Any], key: PRNGKeyArray, batch: tuple[int, ...], count: int, dtype: Any
) -> Any:
    """A batch of independent results of `fn`. A first trace counts the numbers that it takes."""
    widths: list[int] = []

    def record(k: int) -> Array:
        widths.append(k)
        return jnp.zeros((count, k), dtype)

    def one(numbers: Array) -> Any:
        pieces = iter(jnp.split(numbers, np.cumsum(widths)[:-1]))
        return fn(Source(count, lambda k: next(pieces).T))

    jax.eval_shape(lambda: fn(Source(count, record)))
    shape = math.prod(batch), sum(widths), count
    # The barriers keep the compiler from running the generator itself, or copying it to each use.
    flat = jax.random.uniform(jax.lax.optimization_barrier(key), (math.prod(shape),), dtype)
    numbers = jax.lax.optimization_barrier(jnp.maximum(flat, jnp.finfo(dtype).eps / 2))
    results = jax.vmap(one)(numbers.reshape(shape))
    return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), results)

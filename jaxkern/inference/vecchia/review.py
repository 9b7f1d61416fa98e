"""What more neighbours would change, from a sample of the rows. It needs no targets.

If further neighbours lower a row's conditional variance from v to v′, they move its conditional
mean by √(v − v′) in root mean square, and raise its term of the likelihood by ½ log(v / v′) on
average. They are the next nearest rows, some from further and further away, and the rows that are
most correlated with it wherever they lie.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxkern.covariance.matrices import tile_size
from jaxkern.inference.vecchia.landmarks import Basis, remainder
from jaxkern.inference.vecchia.neighbours import Search, from_host
from jaxkern.inference.vecchia.selection import floored, selected
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, lower_factor
from jaxkern.runtime.tiles import map_rows, take

_SAMPLED, _CORRELATED = 128, 32
DENSE = 4096  # rows, up to which `Exact` costs no more than further neighbours
_CLOSE, _USABLE = 0.002, 0.004  # nats for each row
_CLOSE_MEANS, _USABLE_MEANS = 0.15, 0.4
# The places of the further neighbours, among the earlier rows that are not neighbours, by distance.
_FURTHER = np.append(np.arange(80), np.geomspace(80, 4000, 32).astype(int))


class Review(NamedTuple):
    """How far an approximation is from one with many more neighbours.

    Attributes:
        nats: What the log likelihood of one column of targets is expected to lack.
        means: The root mean square change in a row's mean, in standard deviations of f.
        rows: How many rows count.
    """

    nats: Float[Array, ""]
    means: Float[Array, ""]
    rows: Float[Array, ""]

    def is_close(self, predicts: bool) -> Bool[Array, ""]:
        """Whether to spend no more. A NaN, which spoils the result by itself, asks for nothing."""
        is_far = (self.rows <= DENSE) & (self.nats > 0.5 + _CLOSE * self.rows)
        return self.is_usable(False) & ~(is_far | predicts & (self.means > _CLOSE_MEANS))

    def is_usable(self, predicts: bool) -> Bool[Array, ""]:
        """Whether a result may be returned, if no more can be spent."""
        return ~((self.nats > 5 + _USABLE * self.rows) | predicts & (self.means > _USABLE_MEANS))


def _sample(sites: np.ndarray, order: np.ndarray, search: Search) -> tuple[np.ndarray, np.ndarray]:
    """A place from each of equal parts of the order, and its row's further neighbours."""
    rows, count = order[order >= 0].astype(int), search.neighbors // len(search.stretches)
    shares = (np.arange(_SAMPLED) + np.random.default_rng(0).random(_SAMPLED)) / _SAMPLED
    places = (shares * len(rows)).astype(np.int32)
    further = np.full((len(search.stretches), _SAMPLED, len(_FURTHER)), -1, np.int32)
    for stretch, each in zip(search.stretches, further, strict=True):
        columns = (sites[rows] * stretch).T.copy()
        for found, place in zip(each, places, strict=True):
            if len(wanted := count + _FURTHER[count + _FURTHER < place]):
                squares: Any = sum((column[:place] - column[place]) ** 2 for column in columns)
                near = np.argpartition(squares, wanted[-1])[: wanted[-1] + 1]
                ranks = np.argsort(squares[near])
                chosen = near[ranks[wanted]]
                found[: len(wanted)] = rows[chosen]
    return places, np.hstack(list(further))


def review(
    kernel: Kernel, X: Array, noise: Array, Z: Array, sites: Array, table: Array, search: Search
) -> Review:
    """The review of the families from this table of candidates, beside the landmarks Z."""
    kernel, X, noise, Z = jax.lax.stop_gradient((kernel, X, noise, Z))
    n, size, order, basis = len(X), search.neighbors + 1, table[:, -1], Basis.of(kernel, Z)
    shapes = [(_SAMPLED,), (_SAMPLED, len(search.stretches) * len(_FURTHER))]
    places, further = from_host(_sample, (search,), shapes, sites, order)
    members = selected(kernel, X, noise, Z, table[places], search.neighbors)
    if table.shape[1] > size:
        further = jnp.hstack([table[places, :-1], further])
    F, ordered = kernel._features(X), kernel._features(X[order])
    prior, rows = kernel._diagonal(F), jnp.sum(order >= 0).astype(noise.dtype)
    noise = floored(noise, prior)
    weights = jax.lax.rsqrt(prior + noise)[order]

    def correlated(place: Array) -> Array:
        own = kernel._block(take(ordered, place[None]), ordered)[0]
        score = jnp.abs(own) * weights * weights[place]
        score = jnp.where(jnp.arange(n) < place, score, -1).astype(jnp.float32)
        best = jax.lax.top_k(score, min(n, _CORRELATED))[1]
        return jnp.where(best < place, order[best], -1)

    others = map_rows(jax.vmap(correlated), places, max(1, 4 * tile_size() ** 2 // n))
    families = jnp.hstack([members[:, :-1], further, others, members[:, -1:]])

    def one(family: Array) -> tuple[Array, Array]:
        family = jnp.where(jnp.tril(family[:, None] == family, -1).any(axis=1), -1, family)
        K = remainder(kernel._block(*[take(F, family)] * 2), basis.at(kernel, X[family]), family)
        last = lower_factor(add_diagonal(K, jnp.where(family >= 0, noise[family], 1)))[-1] ** 2
        gain, own = jnp.sum(last[size - 1 : -1]), noise[family[-1]]
        # The low-rank part has a variance too, and f is not known better than all the rows tell.
        of_f = jnp.maximum(last[-1] - own, 0) + own * (len(Z) + 1) / rows
        return jnp.log1p(gain / last[-1]) / 2, gain / of_f

    length = max(1, tile_size() ** 2 // families.shape[1] ** 2)
    nats, squares = map_rows(jax.vmap(one), families, length)
    return Review(rows * jnp.mean(nats), jnp.sqrt(jnp.mean(squares)), rows)

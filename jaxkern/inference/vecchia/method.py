"""Inference in linear time, by near neighbours (Vecchia, 1988) beside a low-rank part."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxkern.core.arrays import on_host, to_device, to_host
from jaxkern.core.errors import or_impossible, unless
from jaxkern.core.inputs import as_count, float_dtype
from jaxkern.core.parameters import Role, cast, declare, replace
from jaxkern.core.precision import matmul
from jaxkern.covariance.matrices import diagonal
from jaxkern.covariance.nystrom import nugget
from jaxkern.inference.base import TOO_LARGE, Conditioned, Evidence, Inference
from jaxkern.inference.exact import Exact
from jaxkern.inference.vecchia.blocks import OnSites
from jaxkern.inference.vecchia.density import Rows, Terms, integrated, log_density, precision
from jaxkern.inference.vecchia.joint import Seen, joint
from jaxkern.inference.vecchia.landmarks import Basis, choose_landmarks
from jaxkern.inference.vecchia.neighbours import families, graph
from jaxkern.inference.vecchia.posterior import Neighboured, informative_rows
from jaxkern.inference.vecchia.review import Review, review
from jaxkern.inference.vecchia.scales import scales_of, sites_of
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import least_jitter
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.programs import program

T = TypeVar("T")

_SKETCHED = 3000  # terms
_MOST_NEIGHBORS = 1000
_USUAL_RANK, _HIGH_RANK = 256, 768
_ENTRIES = 2**26  # of the low-rank part, at the most that the method chooses
_DENSE = 4096  # rows, up to which `Exact` costs no more than further neighbours

_TOO_FAR = (
    "Vecchia is too far from exact on these rows. With {size.neighbors} neighbours and a rank of "
    "{size.rank}, its likelihood lacks {found.nats:,.0f} nats, and its means are {found.means:.2f} "
    "standard deviations off. Use inference=Iterative() or Sparse(points), or give rank= and "
    "neighbors= yourself, and read their errors from diagnose."
)


class Size(NamedTuple):
    """How much an approximation spends."""

    neighbors: int
    rank: int


class Plan(NamedTuple):
    """What depends on the kernel's values, and is held through the steps of a fit."""

    scales: Int[Array, " d"]
    landmarks: Array


def _as_ordering(ordering: Any) -> str:
    if not isinstance(ordering, str) or ordering not in ("maxmin", "given"):
        raise ValueError(f"ordering is {ordering!r}, but must be 'maxmin' or 'given'.")
    return str(ordering)


def _as_rank(rank: Any) -> int | None:
    return None if rank is None else as_count(rank, "rank", minimum=0)


class Vecchia(Inference):
    """Inference in which each row depends on a few earlier rows, in time linear in the rows.

    A low-rank part through `rank` of the rows carries what is smooth, seasonal or far away. In
    what remains, each row is conditioned on the earlier rows that are nearest in the kernel's own
    scales. It takes any kernel, and suits those that vary in up to about four directions. With
    `neighbors` ≥ n − 1 or `rank` ≥ n it is `Exact`. `diagnose` tells how far it is from that.

    Attributes:
        neighbors: How many rows each depends on: at most 1,000, unless that is all of them.
        ordering: `"maxmin"` goes from coarse to fine. `"given"` keeps the order of the rows.
        rank: How many rows the low-rank part goes through. With None, the method takes the least
            that is accurate, with more neighbours if need be, or refuses. A number is taken as
            it is.

    Example:
        ```python
        X = jax.random.uniform(jax.random.key(0), (500, 2))
        gp = jk.GP(jk.Matern12(0.3), noise_variance=0.01, inference=jk.Vecchia(20))
        jk.log_marginal_likelihood(gp, X, jnp.sin(5 * X[:, 0]))
        ```
    """

    neighbors: int = eqx.field(
        static=True, default=30, converter=functools.partial(as_count, name="neighbors")
    )
    ordering: str = eqx.field(static=True, default="maxmin", kw_only=True, converter=_as_ordering)
    rank: int | None = eqx.field(static=True, default=None, kw_only=True, converter=_as_rank)
    # The `Size` that was chosen for the data at hand. Without one, a program chooses for itself.
    _chosen: tuple[int, ...] = eqx.field(static=True, default=(), init=False, repr=False)
    _held: Plan | None = declare(Role(fixed=True), default=None, init=False, repr=False)

    def _sizes(self, n: int) -> list[Size]:
        """Those to try for n rows, in turn."""
        if self.rank is not None or n <= _USUAL_RANK:
            return [Size(self.neighbors, _USUAL_RANK if self.rank is None else self.rank)]
        most, count = max(32, _ENTRIES // n), self.neighbors
        more = max(count, min(2 * max(count, 30), _MOST_NEIGHBORS))
        usual, high = min(_USUAL_RANK, most), min(_HIGH_RANK, most)
        last = [Size(more, _DENSE)] if n <= _DENSE else [Size(more, usual), Size(more, high)]
        return [Size(count, 0), Size(count, usual), *last]

    def _size(self, n: int) -> Size:
        return Size(*self._chosen) if self._is_chosen(n) else self._sizes(n)[:2][-1]

    def _is_chosen(self, n: int) -> bool:
        return self._held is not None or self._chosen in self._sizes(n)

    def _with(self, size: tuple[int, ...]) -> Self:
        return replace(self, _chosen=tuple(size), _held=None)

    def _covers(self, X: Array) -> bool:
        """Whether nothing is left out, so that `Exact` gives the same in less time."""
        neighbors, rank = self._size(len(X))
        if _MOST_NEIGHBORS < self.neighbors < len(X) - 1:
            raise ValueError(
                f"neighbors is {self.neighbors:,}, but must be at most {_MOST_NEIGHBORS:,}, since "
                "each row factorises a matrix of that side. From 10 to 100 are usual."
            )
        return neighbors >= len(X) - 1 or rank >= len(X)

    def _is_open(self, X: Array) -> bool:
        """Whether the size is yet to be chosen."""
        return self.rank is None and not self._is_chosen(len(X)) and not self._covers(X)

    def _plan(self, kernel: Kernel, X: Array, informative: Bool[Array, " n"]) -> tuple[Plan, Array]:
        """The plan, and the families that follow from it."""
        (count, rank), held = self._size(len(X)), self._held
        scales = scales_of(kernel, X, informative, self.neighbors) if held is None else held.scales
        members = families(sites_of(kernel, X, scales), informative, count, self.ordering)
        return held or Plan(scales, choose_landmarks(kernel, X, members[:, -1], rank)), members

    def _terms(self, members: Array, dtype: Any) -> Terms:
        return Terms(members, (members[:, -1] >= 0).astype(dtype))

    def _review(self, kernel: Kernel, X: Array, noise: Array) -> Review:
        if self._covers(X):
            return Review(*jnp.array([0, 0, len(X)], noise.dtype))
        plan, members = self._plan(kernel, X, informative_rows(kernel, X, noise))
        return review(kernel, X, noise, sites_of(kernel, X, plan.scales), members, plan.landmarks)

    # Outside `jit` the host chooses the size, and only that one is compiled.

    def _suited(
        self, kernel: Kernel, X: Array, noise: Array, *, predicts: bool, throw: bool
    ) -> Self:
        if self._held is not None:
            return self
        method, problem = self._with(()), constant((kernel, X, noise))
        if not method._is_open(X) or not on_host(problem):
            return method
        # A prediction may lie in a gap or far ahead, of which the rows say nothing.
        for size in method._sizes(len(X))[predicts:]:
            if (method := self._with(size))._covers(X):
                return method
            found, is_costly = to_host(_reviewed(method, *problem)), size.neighbors > self.neighbors
            if found.is_usable(predicts) if is_costly else found.is_close(predicts):
                break
        if throw and not found.is_usable(predicts):
            raise ValueError(_TOO_FAR.format(size=size, found=found))
        return method

    def _accuracy(self, kernel: Kernel, X: Array, noise: Array) -> dict[str, Any]:
        return _accuracy(self, kernel, X, noise)

    def _by_size(self, compute: Callable[[Self], T], kernel: Kernel, X: Array, noise: Array) -> T:
        """`compute` at the size that suits, or NaN where only the host could choose one."""
        if not self._is_open(X):
            return compute(self)
        plain, usual = map(self._with, self._sizes(len(X))[:2])

        def with_rank() -> T:
            return unless(~usual._review(kernel, X, noise).is_usable(False), compute(usual))

        is_close = plain._review(kernel, X, noise).is_close(False)
        return jax.lax.cond(is_close, lambda: compute(plain), with_rank)

    def _prepare(self, kernel: Kernel, X: Array) -> Self:
        if self._held is not None or self._covers(X):
            return self
        # On the host, `_revised` spends more if the result of the fit asks for it.
        is_first = self._is_open(X) and on_host(constant((kernel, X)))
        method = self._with(Size(self.neighbors, 0) if is_first else self._size(len(X)))
        return replace(method, _held=_planned(method, *constant((kernel, X))))

    def _revised(self, kernel: Kernel, X: Array, noise: Array, *, times: int) -> Self | None:
        if self._held is None:
            return None
        size, problem = self._size(len(X)), constant((kernel, X, noise))
        if not on_host(problem):
            is_settled = times > 0 or len(self._held.scales) == 1 and not size.rank
            return None if is_settled else self._with(size)._prepare(kernel, X)
        needed = self._with(())._suited(*problem, predicts=False, throw=True)._size(len(X))
        method = self._with(max(size, needed))._prepare(kernel, X)
        if method._held is None or needed > size:
            return method
        moved = np.ptp(to_host(method._held.scales) - to_host(self._held.scales))
        return method if moved >= 2 and times < 4 else None

    def _sketch(self, rows: int) -> Inference | None:
        if rows <= 3 * _SKETCHED:
            return None
        held = self._held and self._held._replace(landmarks=self._held.landmarks[:0])
        sketch = _Sketch(self.neighbors, ordering=self.ordering, rank=0)
        return replace(sketch._with(Size(self.neighbors, 0)), _held=held)

    def _for_sites(self, kernel: Kernel, X: Array, noise: Array) -> Inference:
        if self._covers(X):
            return OnSites(self, None)
        plan = self._plan(kernel, X, informative_rows(kernel, X, noise))[0]
        return OnSites.of(self, kernel, X, sites_of(kernel, X, plan.scales), plan.landmarks)

    def _problem(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Rows, Terms]:
        plan, members = self._plan(kernel, X, informative_rows(kernel, X, noise))
        return Rows.of(kernel, X, noise, B, plan.landmarks), self._terms(members, noise.dtype)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        if self._covers(X):
            return Exact()._evidence(kernel, X, residual, noise)

        def density(method: Self) -> Array:
            return log_density(kernel, *method._problem(kernel, X, residual, noise))

        # A row that says nothing of f is its noise alone.
        informative = informative_rows(kernel, X, noise)[:, None]
        alone = jnp.where(informative, 1, noise[:, None])
        rest = jnp.sum(~informative * (residual**2 / alone + jnp.log(2 * math.pi * alone)))
        return Evidence(or_impossible(self._by_size(density, kernel, X, noise) - rest / 2))

    def _precision(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Array, Array]:
        """C⁻¹B and the diagonal of C⁻¹, for the C of the evidence."""
        solved, own = self._by_size(
            lambda method: precision(kernel, *method._problem(kernel, X, B, noise)),
            kernel,
            X,
            noise,
        )
        informative = informative_rows(kernel, X, noise)
        alone = ~informative / jnp.where(informative, 1, noise)
        return solved + alone[:, None] * B, own + alone

    def _solved(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> Array:
        if self._covers(X):
            return Exact()._solved(kernel, X, B, noise)
        # As much as `Exact` would add where rows without noise are repeated.
        least = 100 * jnp.finfo(noise.dtype).eps * jax.lax.stop_gradient(diagonal(kernel, X))
        return self._precision(kernel, X, B, jnp.where(noise < least, noise + least, noise))[0]

    def _leave_one_out(
        self, kernel: Kernel, X: Array, residual: Array, noise: Array
    ) -> tuple[Array, Array]:
        if self._covers(X):
            return Exact()._leave_one_out(kernel, X, residual, noise)
        solved, own = self._precision(kernel, X, residual, noise)
        return solved / own[:, None], 1 / own

    def _condition(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Conditioned:
        method = self._with(self._size(len(X)))
        if self._covers(X):
            jitter = Exact()._condition(kernel, X, residual, noise).jitter
            return Neighboured(X, residual, jitter, kernel, noise, method)
        plan, members = self._plan(kernel, X, informative := informative_rows(kernel, X, noise))
        rows = Rows.of(kernel, X, noise, residual, plan.landmarks)
        terms = self._terms(members, noise.dtype)
        jitter, beta = (
            _jitter(*jax.lax.stop_gradient((kernel, rows, noise)), terms, informative),
            None,
        )
        if len(plan.landmarks):
            value, beta = integrated(kernel, rows._replace(variance=rows.variance + jitter), terms)
            jitter = unless(jnp.isnan(value), jitter)
        if self._is_open(X):
            jitter = unless(~self._review(kernel, X, noise).is_usable(True), jitter)
        return Neighboured(X, residual, jitter, kernel, noise, method, *plan, beta)

    def _update(self, state: Any, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Any:
        if not isinstance(state, Neighboured):
            return Exact()._update(state, kernel, X, residual, noise)
        old, new = (state.centers, state.coefficients, state.noise), (X, residual, noise)
        return self._condition(kernel, *map(jnp.concatenate, zip(old, new, strict=True)))

    def _sample_prior(
        self, key: PRNGKeyArray, kernel: Kernel, X: Array, count: int, p: int
    ) -> Array:
        if (method := self._with(()))._covers(X):
            return super()._sample_prior(key, kernel, X, count, p)
        plan = method._plan(kernel, X, jnp.ones(len(X), bool))[0]
        # What remains is the posterior, given one row that is not informative.
        sites, H = sites_of(kernel, X, plan.scales), Basis.of(kernel, plan.landmarks).at(kernel, X)
        nothing = jnp.zeros((1, p), sites.dtype)
        options = self.neighbors, self.ordering, len(X), False
        found = graph(sites, sites[:1], jnp.zeros(1, bool), *options)
        f = joint(kernel, X, H, found, kernel, Seen(X[:1], H[:1], nothing[:, 0], nothing))
        normals = jax.random.normal(jax.random.fold_in(key, 1), (count, H.shape[1], p), H.dtype)
        return f.at_rows(p).sample(key, count) + matmul(H, normals)


def _jitter(
    kernel: Kernel, rows: Rows, noise: Array, terms: Terms, informative: Array
) -> Float[Array, ""]:
    """The least with which every family factorises. Noise that is clear of rounding needs none."""
    prior = kernel._diagonal(rows.features)

    def factorises(jitter: Array) -> Array:
        raised = rows._replace(variance=rows.variance + jitter, r=0 * noise[:, None])
        is_clear = (
            bool(rows.basis.size) & (noise + jitter > 100 * nugget(noise.dtype) * prior).all()
        )
        return jax.lax.cond(
            is_clear, lambda: is_clear, lambda: jnp.isfinite(integrated(kernel, raised, terms)[0])
        )

    count = jnp.maximum(jnp.sum(informative), 1).astype(noise.dtype)
    return least_jitter(factorises, jnp.sum(prior * informative) / count)


_reviewed = program(Vecchia._review, mend=TOO_LARGE)


def _accuracy(method: Vecchia, kernel: Kernel, X: Array, noise: Array) -> dict[str, Any]:
    found = to_host(_reviewed(method, kernel, X, noise))
    neighbors, rank = np.minimum(method._size(len(X)), len(X)).astype(np.int32)
    errors = {"likelihood_error": found.nats, "mean_error": found.means}
    direct = {"residual": 0 * found.nats, "steps": np.int32(0)}
    fields = {
        "converged": found.is_usable(True) & (found.nats >= 0),
        "neighbors": neighbors,
        "rank": rank,
    }
    return to_device(errors | direct | fields)


@program(mend=TOO_LARGE)
def _planned(method: Vecchia, kernel: Kernel, X: Array) -> Plan:
    return method._plan(cast(kernel, float_dtype(X)), X, jnp.ones(len(X), bool))[0]


class _Sketch(Vecchia):
    """A weighted sample of the terms. It keeps more of the early ones, which see long distances."""

    def _terms(self, members: Array, dtype: Any) -> Terms:
        weights = super()._terms(members, dtype).weights
        edges = np.unique((len(members) * np.linspace(0, 1, _SKETCHED) ** 2).astype(int))
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        return Terms(members[chosen], weights[chosen] * np.diff(edges).astype(dtype))

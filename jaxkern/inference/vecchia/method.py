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
from jaxkern.inference.vecchia.joint import NewRows, Seen
from jaxkern.inference.vecchia.landmarks import Basis, choose_landmarks
from jaxkern.inference.vecchia.neighbours import Search, families, graph
from jaxkern.inference.vecchia.posterior import Neighboured, informative_rows
from jaxkern.inference.vecchia.review import DENSE, Review, review
from jaxkern.inference.vecchia.scales import scales_of, sites_of, stretches_of
from jaxkern.inference.vecchia.selection import CANDIDATES, selected
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import least_jitter
from jaxkern.optimise.implicit import constant
from jaxkern.runtime.programs import program

T = TypeVar("T")

_SKETCHED = 2000  # terms
_MOST_NEIGHBORS = 1000
_LOW_RANK, _USUAL_RANK, _HIGH_RANK = 128, 256, 768
_ENTRIES = 2**26  # of the low-rank part, at the most that the method chooses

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
    members: Int[Array, "n k"]  # the families, if they depend on more than the scales; else empty

    def serves(self, X: Array) -> bool:
        """Whether it has the families of these rows. A sample of them has its own."""
        return len(self.members) == len(X)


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
        count, more = (
            self.neighbors,
            max(self.neighbors, min(2 * self.neighbors, _MOST_NEIGHBORS), 60),
        )
        if n <= DENSE:  # a size then takes longer to compile than to compute
            return [Size(count, 0), Size(count, _USUAL_RANK), Size(more, DENSE)]
        low, usual, high = (
            min(rank, max(32, _ENTRIES // n)) for rank in (_LOW_RANK, _USUAL_RANK, _HIGH_RANK)
        )
        sizes = (count, 0), (count, low), (count, usual), (more, usual), (more, high)
        return list(dict.fromkeys(Size(*size) for size in sizes))

    def _size(self, n: int) -> Size:
        """The one that was chosen, or else the largest with the neighbours that were asked for."""
        if self._is_chosen(n):
            return Size(*self._chosen)
        return max(
            size
            for size in self._sizes(n)
            if size.neighbors == self.neighbors and size.rank <= (self.rank or _USUAL_RANK)
        )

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

    def _search(self, kernel: Kernel, X: Array) -> Search:
        return Search(stretches_of(kernel, X), self._size(len(X)).neighbors, self.ordering)

    def _nearest(
        self, kernel: Kernel, X: Array, informative: Bool[Array, " n"], selects: bool = False
    ) -> tuple[Plan, Array]:
        """The plan, and each row's nearest earlier ones: more, if it `selects` from among them."""
        held, search = self._held, self._search(kernel, X)
        if selects and len(search.stretches) > 1:
            search = search._replace(neighbors=CANDIDATES * search.neighbors)
        scales = scales_of(kernel, X, informative, self.neighbors) if held is None else held.scales
        table = families(sites_of(kernel, X, scales), informative, search)
        rank = self._size(len(X)).rank
        return held or Plan(
            scales, choose_landmarks(kernel, X, table[:, -1], rank), table[:0, :0]
        ), table

    def _plan(self, kernel: Kernel, X: Array, noise: Array) -> tuple[Plan, Array]:
        """The plan, and the families that follow from it."""
        held, count = self._held, self._size(len(X)).neighbors
        if held is not None and held.serves(X):
            return held, held.members
        plan, table = self._nearest(kernel, X, informative_rows(kernel, X, noise), held is None)
        members = selected(kernel, X, noise, plan.landmarks, table, count)
        return plan if members is table else plan._replace(members=members), members

    def _holding(self, kernel: Kernel, X: Array, noise: Array) -> Self:
        if self._covers(X) or self._is_open(X):
            return self
        return replace(self._with(self._size(len(X))), _held=self._plan(kernel, X, noise)[0])

    def _alone(self, kernel: Kernel, X: Array, noise: Array) -> Float[Array, " n"]:
        """The precision of each row that has no family, as a gap has not, and zero elsewhere."""
        has_family = informative_rows(kernel, X, noise)
        if self._held is not None and self._held.serves(X):
            has_family = jnp.isin(
                jnp.arange(len(X)), self._held.members[:, -1], method="binary_search"
            )
        return ~has_family / jnp.where(has_family, 1, noise + constant(diagonal(kernel, X)))

    def _terms(self, members: Array, dtype: Any) -> Terms:
        return Terms(members, (members[:, -1] >= 0).astype(dtype))

    def _review(self, kernel: Kernel, X: Array, noise: Array) -> Review:
        if self._covers(X):
            return Review(*jnp.array([0, 0, len(X)], noise.dtype))
        plan, table = self._nearest(kernel, X, informative_rows(kernel, X, noise), True)
        sites = sites_of(kernel, X, plan.scales)
        return review(kernel, X, noise, plan.landmarks, sites, table, self._search(kernel, X))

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
        plain, usual = self._with(Size(self.neighbors, 0)), self._with(self._size(len(X)))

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
        method, is_unselected = (
            self._with(size),
            not self._held.serves(X) and len(stretches_of(kernel, X)) > 1,
        )
        if not on_host(problem):
            is_settled = times > 0 or len(self._held.scales) == 1 and not size.rank
            return None if is_settled else _holding(method, *problem)
        needed = self._with(())._suited(*problem, predicts=False, throw=True)._size(len(X))
        if needed <= size and not is_unselected:
            plain = _planned(Vecchia(self.neighbors, rank=0), *problem[:2])
            if times >= 4 or np.ptp(to_host(plain.scales) - to_host(self._held.scales)) < 2:
                return None
        return _holding(self._with(max(size, needed)), *problem)

    def _sketch(self, rows: int) -> Inference | None:
        if rows <= 3 * _SKETCHED:
            return None
        held = self._held and Plan(
            self._held.scales, self._held.landmarks[:0], self._held.members[:0, :0]
        )
        count = rows // 7 if rows > 20 * _SKETCHED else _SKETCHED
        sketch = _Sketch(self.neighbors, count, ordering=self.ordering, rank=0)  # type: ignore[arg-type]
        return replace(sketch._with(Size(self.neighbors, 0)), _held=held)

    def _for_sites(self, kernel: Kernel, X: Array, noise: Array) -> Inference:
        if self._covers(X):
            return OnSites(self, None)
        method = self._holding(kernel, X, noise)
        plan = method._nearest(kernel, X, informative_rows(kernel, X, noise))[0]
        return OnSites.of(method, kernel, X, sites_of(kernel, X, plan.scales), plan.landmarks)

    def _problem(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Rows, Terms]:
        plan, members = self._plan(kernel, X, noise)
        return Rows.of(kernel, X, noise, B, plan.landmarks), self._terms(members, noise.dtype)

    def _evidence(self, kernel: Kernel, X: Array, residual: Array, noise: Array) -> Evidence:
        if self._covers(X):
            return Exact()._evidence(kernel, X, residual, noise)

        def density(method: Self) -> Array:
            return log_density(kernel, *method._problem(kernel, X, residual, noise))

        alone = self._alone(kernel, X, noise)[:, None]
        rest = jnp.sum(alone * residual**2 - jnp.log(jnp.where(alone > 0, alone / math.tau, 1)))
        return Evidence(or_impossible(self._by_size(density, kernel, X, noise) - rest / 2))

    def _precision(self, kernel: Kernel, X: Array, B: Array, noise: Array) -> tuple[Array, Array]:
        """C⁻¹B and the diagonal of C⁻¹, for the C of the evidence."""
        solved, own = self._by_size(
            lambda method: precision(kernel, *method._problem(kernel, X, B, noise)),
            kernel,
            X,
            noise,
        )
        alone = self._alone(kernel, X, noise)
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
        (plan, members), informative = (
            self._plan(kernel, X, noise),
            informative_rows(kernel, X, noise),
        )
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
        return Neighboured(X, residual, jitter, kernel, noise, method, *plan[:2], beta)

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
        plan = method._nearest(kernel, X, jnp.ones(len(X), bool))[0]
        # What remains is the posterior, given one row that is not informative.
        sites, H = sites_of(kernel, X, plan.scales), Basis.of(kernel, plan.landmarks).at(kernel, X)
        nothing = jnp.zeros((1, p), sites.dtype)
        seen, observed = Seen(X[:1], H[:1], nothing[:, 0], nothing), jnp.full((len(X), 1), -1)
        found = graph(sites, sites, method._search(kernel, X), len(X))
        f = NewRows(kernel, X, H, observed, kernel, seen).joint(found)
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
_holding = program(Vecchia._holding, mend=TOO_LARGE)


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
    return method._nearest(cast(kernel, float_dtype(X)), X, jnp.ones(len(X), bool))[0]


class _Sketch(Vecchia):
    """A weighted sample of the terms. It keeps more of the early ones, which see long distances."""

    count: int = eqx.field(static=True, default=_SKETCHED)

    def _sketch(self, rows: int) -> Inference | None:
        return replace(self, count=_SKETCHED) if self.count > _SKETCHED else None

    def _search(self, kernel: Kernel, X: Array) -> Search:
        # The scales are those of a start, which may be far off, so its searches differ far more.
        search = super()._search(kernel, X)
        return search._replace(stretches=tuple(tuple(x**3 for x in s) for s in search.stretches))

    def _terms(self, members: Array, dtype: Any) -> Terms:
        weights = super()._terms(members, dtype).weights
        edges = np.unique((len(members) * np.linspace(0, 1, self.count) ** 2).astype(int))
        chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        return Terms(members[chosen], weights[chosen] * np.diff(edges).astype(dtype))

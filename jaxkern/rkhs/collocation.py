"""Quick steps for equalities that read each function only at its own centres, as for a PDE.

They are then g(v) for the values v = Kα = Lz, so no kernel is evaluated again. Each row of g reads
a few values, so the Jacobian is a sparse matrix times L. The steps are those of `Factored`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float
from scipy.linalg import get_blas_funcs

from jaxkern.constrained import equalities
from jaxkern.constrained.problem import MEND, Constraints, Local, Problem, probes
from jaxkern.core.arrays import on_host, to_host
from jaxkern.covariance.matrices import check_like
from jaxkern.function import KernelFunction, Pointwise
from jaxkern.linalg.cholesky import solve_lower
from jaxkern.means import mean_values
from jaxkern.observe.functionals import joined, laid_out, slots_of
from jaxkern.optimise.implicit import constant
from jaxkern.rkhs.statement import flattened
from jaxkern.rkhs.unknowns import Part, Stacked, Unknowns, is_function
from jaxkern.runtime.pinning import restored
from jaxkern.runtime.programs import applied, for_loop, program
from jaxkern.runtime.traces import trace

_SPARSE = 0.02  # the share of entries, up to which a sparse product is the quicker


class _Lookup:
    """Where a user's rows are among a function's centres."""

    def __init__(self, f: KernelFunction):
        self.f, self.slots = restored(f), slots_of(f.centers)
        self.places = {key: i for i, key in enumerate(self._keys(f.centers))}

    def _keys(self, X: Any) -> list[bytes]:
        return [row.tobytes() for row in np.asarray(laid_out(to_host(X), self.slots)) + 0.0]

    def __call__(self, X: Any) -> tuple[Any, np.ndarray]:
        """The checked rows, and their places. It raises unless each is known to be a centre."""
        with jax.ensure_compile_time_eval():
            X = check_like(self.f.kernel, self.f._schema.numbers(X), self.f.centers, "X", "")
        if joined(self.slots, slots_of(X)) != self.slots:
            raise KeyError
        return X, np.array([self.places[key] for key in self._keys(X)])


class _Table(Pointwise):
    """A function that is known only at its centres, where it is `values` more than its mean."""

    values: Array
    mean: Any
    lookup: _Lookup = eqx.field(static=True)

    @property
    def centers(self) -> Any:
        return self.lookup.f.centers

    def _at_rows(self, X: Any) -> Array:
        X, places = self.lookup(X)
        is_slice = (np.diff(places) == 1).all()  # whose derivative needs no scatter
        values = self.values[slice(places[0], places[-1] + 1) if is_slice else places]
        return values + mean_values(self.mean, X, values.shape)


def collocated(stated: Stacked, function: Callable[[Any, Any], Any]) -> "Collocation | None":
    """The method for a user's equalities, on the host, if it serves them."""
    unknowns = stated.unknowns

    def table(given: Any, found: Any, parts: Any) -> Any:
        if not is_function(given) or parts.coefficients is not Part.PENALISED:
            return found
        return _Table(found.coefficients, restored(found).mean, _Lookup(given))

    def outer(v: Array) -> Array:
        parts = jax.tree.unflatten(jax.tree.structure(unknowns.tree), unknowns.parts)
        tables = jax.tree.map(table, unknowns.tree, unknowns.filled(v), parts, is_leaf=is_function)
        return flattened(function(tables, stated.args), v.dtype)

    try:
        traced = constant(trace(outer, unknowns.start(), origin=function))
    except Exception:  # it has been traced before, so it asks a table for more than that holds
        return None
    return Collocation(traced, unknowns) if on_host(traced) else None


@program(mend=MEND)
def _jacobian(outer: Constraints, v: Array) -> tuple[Array, Float[Array, "m n"]]:
    c, pullback = jax.vjp(outer, v)
    return c, jax.vmap(pullback)(jnp.eye(len(c), dtype=c.dtype))[0]


def _times(L: np.ndarray, z: np.ndarray, trans: int = 0) -> np.ndarray:
    return get_blas_funcs("trmv", (L,))(L.T, z, trans=1 - trans)


@dataclasses.dataclass(frozen=True, eq=False)
class Collocation(equalities.Factored):
    """The `Method` for equalities that are `outer` of the values and the free numbers."""

    outer: Constraints
    unknowns: Unknowns

    def _by_output(self, fn: Callable[..., Any], x: np.ndarray) -> np.ndarray:
        """x, with `fn(K, L, part)` for the part of its last axis that each output has."""
        found = x.copy()
        for (K, L), entries in self.unknowns.outputs():
            found[..., entries] = fn(K, L, x[..., entries])
        return found

    def _values(self, x: np.ndarray) -> np.ndarray:
        """Kα, as the solution will compute it. Lz would hide what K cannot resolve."""
        return self._by_output(lambda K, L, z: K @ solve_lower(L, z, transpose=True), x)

    def evaluator(self, problem: Problem) -> Constraints:
        """The values as a function of x, for many calls."""
        outer = for_loop(applied, self.outer)
        return lambda x: outer(self._values(x))  # type: ignore[arg-type]

    def expander(self, problem: Problem) -> Callable[[Array, Array], Local]:
        """A function of x and λ, for many calls."""
        jacobian, bent = for_loop(_jacobian, self.outer), for_loop(equalities.bent, self.outer)
        moved = functools.partial(self._by_output, lambda _, L, z: _times(L, z))
        V = probes(len(x := self.unknowns.start()), problem.sizes.penalised, x.dtype)
        rounding = np.stack([self._values(v) - moved(v) for v in V], axis=1)

        def times_factor(_: Any, L: np.ndarray, D: np.ndarray) -> np.ndarray:
            if len(entries := np.flatnonzero(D != 0)) > _SPARSE * D.size:
                return D @ L
            places = np.unravel_index(entries, D.shape)
            return scipy.sparse.csr_array((D[places], places), D.shape) @ L

        def local(x: Any, multipliers: Array) -> Local:
            c, D = jacobian(v := self._values(x))
            rows = c, self._by_output(times_factor, D), abs(D @ rounding).max(axis=1)

            def bend(step: np.ndarray) -> np.ndarray:
                curved = bent(v, multipliers, moved(step))
                return self._by_output(lambda _, L, z: _times(L, z, trans=1), curved)

            return equalities.from_rows(problem, x, multipliers, rows, bend)  # type: ignore[arg-type]

        return local

"""The unknowns of a problem as one vector, in which the squared RKHS norm is a sum of squares."""

import enum
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxkern.core.arrays import namespace, to_host
from jaxkern.core.inputs import as_floats, float_dtype
from jaxkern.core.parameters import cast, checked, roles, trainable
from jaxkern.covariance.matrices import dense, jitter_scale
from jaxkern.function import KernelFunction
from jaxkern.kernels.base import Kernel
from jaxkern.linalg.cholesky import add_diagonal, jittered_cholesky, solve_lower
from jaxkern.observe.functionals import slots_of
from jaxkern.optimise.implicit import constant
from jaxkern.rkhs.statement import count_numbers, flattened, traced_numbers
from jaxkern.runtime.jaxprs import is_affine
from jaxkern.runtime.pinning import restored, retraced
from jaxkern.runtime.programs import program
from jaxkern.runtime.traces import Traced, abstract_in, contents


class Part(enum.Enum):
    """What a solver does with a leaf."""

    HELD = enum.auto()
    PENALISED = enum.auto()
    FREE = enum.auto()


Parts = tuple[Part, ...]


class Arrangement(NamedTuple):
    """What is static about a user's unknowns."""

    parts: Parts
    owners: tuple[int, ...]  # for each function, the first with its kernel and centres
    size: int  # how many numbers are solved for


def is_function(node: Any) -> bool:
    """Whether a node of the unknowns is a function."""
    return isinstance(node, KernelFunction)


def _functions(tree: Any) -> list[KernelFunction]:
    return [node for node in jax.tree.leaves(tree, is_leaf=is_function) if is_function(node)]


def parts_of(unknowns: Any, frozen: Callable[[Any], Any] | None) -> Parts:
    """The part of each leaf: kernels, centres and what `frozen` selects are held."""
    structure: Any = jax.tree.structure(unknowns)
    functions = _functions(structure.unflatten(range(structure.num_leaves)))
    kernels = set(jax.tree.leaves([f.kernel for f in functions]))
    coefficients = [f.coefficients for f in functions]

    def part(i: int, moves: bool) -> Part:
        if i in kernels or not moves:
            return Part.HELD
        return Part.PENALISED if i in coefficients else Part.FREE

    return tuple(part(i, moves) for i, moves in enumerate(trainable(unknowns, frozen)))


def _gram_key(f: KernelFunction) -> Hashable:
    leaves, structure = jax.tree.flatten((f.kernel, f.centers))
    return structure, *map(contents, leaves)


def check_unknowns(unknowns: Any, frozen: Callable[[Any], Any] | None) -> tuple[Any, Arrangement]:
    """A user's unknowns, with each number as a finite floating array."""

    def one(path: Any, node: Any) -> Any:
        if isinstance(node, eqx.Module):
            return node
        return as_floats(node, f"unknowns{jax.tree_util.keystr(path)}")

    keys = list(map(_gram_key, _functions(unknowns)))
    is_module = lambda node: isinstance(node, eqx.Module)  # noqa: E731
    unknowns = checked(jax.tree.map_with_path(one, unknowns, is_leaf=is_module))
    unknowns = jax.tree.map(
        lambda u: retraced(u) if is_function(u) else u, unknowns, is_leaf=is_function
    )
    parts = parts_of(unknowns, frozen)
    if (size := count(unknowns, parts, Part.PENALISED, Part.FREE)) == 0:
        raise ValueError(
            "unknowns holds nothing to solve for, but must be a pytree with a KernelFunction or a "
            "number that is not frozen."
        )
    return unknowns, Arrangement(parts, tuple(map(keys.index, keys)), size)


def count(tree: Any, parts: Parts, *kinds: Part) -> int:
    """How many numbers play any of these parts."""
    return sum(
        leaf.size for leaf, p in zip(jax.tree.leaves(tree), parts, strict=True) if p in kinds
    )


def free_vector(tree: Any, parts: Parts, dtype: Any) -> Float[Array, " q"]:
    """The free leaves in a row, the positive ones as logarithms."""
    xp = namespace(*jax.tree.leaves(tree))
    pieces = [
        (xp.log(leaf) if role.positive else leaf).ravel()
        for leaf, role, part in zip(jax.tree.leaves(tree), roles(tree), parts, strict=True)
        if part is Part.FREE
    ]
    return constant(xp.concatenate([xp.zeros(0, dtype), *pieces]))


def with_free(tree: Any, parts: Parts, vector: Float[Array, " q"]) -> Any:
    """The inverse of `free_vector`."""
    leaves, structure = jax.tree.flatten(tree)
    for i, role in enumerate(roles(tree)):
        if parts[i] is Part.FREE:
            piece, vector = vector[: leaves[i].size], vector[leaves[i].size :]
            piece = namespace(piece).exp(piece) if role.positive else piece
            leaves[i] = piece.reshape(leaves[i].shape)
    return jax.tree.unflatten(structure, leaves)


def precision_of(unknowns: Any) -> np.dtype:
    """The dtype to solve in: that of the centres."""
    arrays = [f.centers for f in _functions(unknowns)] or jax.tree.leaves(unknowns)
    return functools.reduce(np.promote_types, map(float_dtype, arrays))


@program(mend="Use fewer centres.")
def _factorised(kernel: Kernel, centers: Array, *, dtype: Any) -> tuple[Array, Array]:
    """K, and the factor L of `Unknowns`, which has no derivative."""
    K = dense(kernel, centers).astype(dtype)
    held = constant(K)
    shifted = add_diagonal(held, 20 * jnp.finfo(dtype).eps * jnp.diagonal(held))
    return K, jittered_cholesky(shifted, jitter_scale(jnp.diagonal(held), slots_of(centers)))[0]


class Unknowns(eqx.Module):
    """x = (z, β), with z = Lᵀα for each function and β the free numbers.

    LLᵀ is K plus a few units of rounding on its diagonal. That keeps α bounded along the null
    space of a singular K, and changes αᵀKα by no more than rounding does.
    """

    tree: Any
    matrices: list[tuple[Float[Array, "n n"], Float[Array, "n n"]]]  # each distinct K and L
    places: tuple[int, ...] = eqx.field(static=True)  # among those, of each penalised function
    parts: Parts = eqx.field(static=True)

    @classmethod
    def of(cls, unknowns: Any, arrangement: Arrangement) -> Self:
        """Those that `check_unknowns` returned. Their matrices are in NumPy, unless traced."""
        dtype, parts = precision_of(unknowns), arrangement.parts
        unknowns = cast(unknowns, dtype)
        marks = _functions(jax.tree.unflatten(jax.tree.structure(unknowns), parts))
        pairs = zip(arrangement.owners, marks, strict=True)
        needed = [owner for owner, f in pairs if f.coefficients is Part.PENALISED]
        distinct = list(dict.fromkeys(needed))
        matrices = [
            to_host(_factorised(restored(f).kernel, f.centers, dtype=dtype))
            for f in map(_functions(unknowns).__getitem__, distinct)
        ]
        return cls(unknowns, matrices, tuple(map(distinct.index, needed)), parts)

    @property
    def factors(self) -> list[Float[Array, "n n"]]:
        """L for each penalised function."""
        return [self.matrices[i][1] for i in self.places]

    @property
    def penalised(self) -> int:
        """The length of z."""
        return count(self.tree, self.parts, Part.PENALISED)

    def _penalised_leaves(self, tree: Any) -> list[Array]:
        pairs = zip(jax.tree.leaves(tree), self.parts, strict=True)
        return [leaf for leaf, part in pairs if part is Part.PENALISED]

    def start(self) -> Float[Array, " n"]:
        """The values that the unknowns were given."""
        given = to_host(self.tree)
        pairs = zip(self.factors, self._penalised_leaves(given), strict=True)
        z = [(L.T @ coefficients).ravel() for L, coefficients in pairs]
        free = free_vector(given, self.parts, np.float32)
        return constant(namespace(free).concatenate([*z, free]))

    def outputs(self) -> Iterator[tuple[tuple[Array, Array], slice]]:
        """For each output of each penalised function: K and L, and its entries of x."""
        end = 0
        for place, leaf in zip(self.places, self._penalised_leaves(self.tree), strict=True):
            first, end, p = end, end + leaf.size, leaf.size // len(leaf)
            yield from ((self.matrices[place], slice(first + j, end, p)) for j in range(p))

    def filled(self, x: Float[Array, " n"], fn: Callable[..., Array] = lambda L, z: z) -> Any:
        """The unknowns with x's free numbers, and with `fn(L, z)` for their coefficients."""
        leaves, structure = jax.tree.flatten(self.tree)
        factors = iter(self.factors)
        for i, part in enumerate(self.parts):
            if part is Part.PENALISED:
                z, x = x[: leaves[i].size].reshape(leaves[i].shape), x[leaves[i].size :]
                leaves[i] = fn(next(factors), z)
        return with_free(jax.tree.unflatten(structure, leaves), self.parts, x)

    def decode(self, x: Float[Array, " n"]) -> Any:
        """The unknowns at x."""
        return self.filled(x, functools.partial(solve_lower, transpose=True))

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """The gradient of ½ Σ αᵀKα in x. It is (z, 0), but moves with K while L is held."""
        coefficients = self._penalised_leaves(self.decode(x))
        matrices = [self.matrices[i] for i in self.places]
        changes = [
            solve_triangular(L, (K - constant(K)) @ alpha, lower=True).ravel()
            for (K, L), alpha in zip(matrices, coefficients, strict=True)
        ]
        return x + jnp.concatenate([*changes, -x[self.penalised :]])


class Stacked(eqx.Module):
    """All that a user's functions g(unknowns, args) return, as one function of x.

    The first gives equalities or residuals, and any others give inequalities. A loss comes last.
    """

    unknowns: Unknowns
    functions: tuple[Traced | None, ...]
    args: Any
    loss: Traced | None = None

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, " m"]:
        point = self.unknowns.decode(x)
        first, *others = self._rows(point, x.dtype)
        if not any(map(count_numbers, self.functions)):
            first = jnp.zeros(1, x.dtype)  # a row that moves nothing keeps the shapes alive
        # An inequality of +inf is no constraint, and a constant that holds is none either.
        rows = [first, *(jnp.where(h == jnp.inf, 1, h) for h in others)]
        if self.loss:
            rows.append(flattened(self.loss(point, self.args), x.dtype).sum(keepdims=True))
        return jnp.concatenate(rows)

    def _rows(self, point: Any, dtype: Any) -> list[Array]:
        return [flattened(g and g(point, self.args), dtype) for g in self.functions]

    def _plain(self, x: Float[Array, " n"]) -> Array:
        return jnp.concatenate([*self._rows(self.unknowns.decode(x), x.dtype), 0 * x[:1]])

    def is_affine(self, *, with_loss: bool) -> bool:
        """Whether the functions are, apart from what is done with infinities."""
        functions = *self.functions, self.loss if with_loss else None
        parts = Stacked(self.unknowns, functions, self.args)
        tree, kinds = self.unknowns.tree, (Part.PENALISED, Part.FREE)
        x: Any = np.zeros(count(tree, self.unknowns.parts, *kinds), precision_of(tree))
        return is_affine(jax.tree_util.Partial(Stacked._plain, parts), x)


def traced_on(unknowns: Any, args: Any, function: Any, name: str) -> Traced:
    """What a user's function of checked unknowns and args computes now."""
    shapes = abstract_in(unknowns, precision_of(unknowns))
    return traced_numbers(function, name, f"{name}(unknowns, args)", shapes, args)

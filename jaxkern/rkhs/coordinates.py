"""The unknowns of a problem as one vector, in which the squared RKHS norm is a sum of squares."""

import enum
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxkern.covariance.matrices import dense
from jaxkern.function import KernelFunction
from jaxkern.inputs import as_floats, float_dtype
from jaxkern.numerics.linalg.cholesky import add_diagonal, jittered_cholesky
from jaxkern.numerics.optimise.implicit import constant
from jaxkern.parameters import cast, checked, roles, trainable


class Part(enum.Enum):
    """What a solver does with a leaf."""

    HELD = enum.auto()
    PENALISED = enum.auto()
    FREE = enum.auto()


Parts = tuple[Part, ...]


def _is_function(node: Any) -> bool:
    return isinstance(node, KernelFunction)


def _functions(tree: Any) -> list[KernelFunction]:
    return [node for node in jax.tree.leaves(tree, is_leaf=_is_function) if _is_function(node)]


def parts_of(unknowns: Any, frozen: Callable[[Any], Any] | None) -> Parts:
    """The part of each leaf: kernels, centres and what `frozen` selects are held."""
    structure: Any = jax.tree.structure(unknowns)
    functions = _functions(structure.unflatten(range(structure.num_leaves)))
    kernels = set(jax.tree.leaves([f.kernel for f in functions]))
    coefficients = [f.coefficients for f in functions]
    return tuple(
        Part.HELD
        if i in kernels or not moves
        else Part.PENALISED
        if i in coefficients
        else Part.FREE
        for i, moves in enumerate(trainable(unknowns, frozen))
    )


def check_unknowns(unknowns: Any, frozen: Callable[[Any], Any] | None) -> tuple[Any, Parts]:
    """A user's unknowns, with each number as a finite floating array, and each leaf's part."""

    def one(path: Any, node: Any) -> Any:
        if isinstance(node, eqx.Module):
            return node
        return as_floats(node, f"unknowns{jax.tree_util.keystr(path)}")

    is_module = lambda node: isinstance(node, eqx.Module)  # noqa: E731
    unknowns = checked(jax.tree.map_with_path(one, unknowns, is_leaf=is_module))
    parts = parts_of(unknowns, frozen)
    if count(unknowns, parts, Part.PENALISED) + count(unknowns, parts, Part.FREE) == 0:
        raise ValueError(
            "unknowns holds nothing to solve for, but must be a pytree with a KernelFunction or a "
            "number that is not frozen."
        )
    return unknowns, parts


def count(tree: Any, parts: Parts, part: Part) -> int:
    """How many numbers play this part."""
    return sum(leaf.size for leaf, p in zip(jax.tree.leaves(tree), parts, strict=True) if p is part)


def free_vector(tree: Any, parts: Parts, dtype: Any) -> Float[Array, " q"]:
    """The free leaves in a row, the positive ones as logarithms."""
    pieces = [
        (jnp.log(leaf) if role.positive else leaf).ravel()
        for leaf, role, part in zip(jax.tree.leaves(tree), roles(tree), parts, strict=True)
        if part is Part.FREE
    ]
    return jax.lax.stop_gradient(jnp.concatenate([jnp.zeros(0, dtype), *pieces]))


def with_free(tree: Any, parts: Parts, vector: Float[Array, " q"]) -> Any:
    """The inverse of `free_vector`."""
    leaves, structure = jax.tree.flatten(tree)
    for i, role in enumerate(roles(tree)):
        if parts[i] is Part.FREE:
            piece, vector = jnp.split(vector, [leaves[i].size])
            leaves[i] = (jnp.exp(piece) if role.positive else piece).reshape(leaves[i].shape)
    return jax.tree.unflatten(structure, leaves)


class Coordinates(eqx.Module):
    """x = (z, β), with z = Lᵀα for each function and β the free numbers.

    LLᵀ is K plus a few units of rounding on its diagonal. That keeps α bounded along the null
    space of a singular K, and changes αᵀKα by no more than rounding does.
    """

    unknowns: Any
    grams: list[Float[Array, "n n"]]
    factors: list[Float[Array, "n n"]]
    parts: Parts = eqx.field(static=True)

    @classmethod
    def of(cls, unknowns: Any, parts: Parts) -> Self:
        """The coordinates of checked unknowns, in the precision of their centres."""
        arrays = [f.centers for f in _functions(unknowns)] or jax.tree.leaves(unknowns)
        dtype = functools.reduce(np.promote_types, map(float_dtype, arrays))
        unknowns = cast(unknowns, dtype)
        marks = _functions(jax.tree.unflatten(jax.tree.structure(unknowns), parts))
        grams = [
            dense(f.kernel, f.centers).astype(dtype)
            for f, mark in zip(_functions(unknowns), marks, strict=True)
            if mark.coefficients is Part.PENALISED
        ]

        def factor(K: Array) -> Array:
            shifted = add_diagonal(K, 20 * jnp.finfo(dtype).eps * jnp.diagonal(K))
            return jittered_cholesky(shifted, jnp.mean(jnp.diagonal(K)))[0]

        return cls(unknowns, grams, [factor(K) for K in constant(grams)], parts)

    @property
    def penalised(self) -> int:
        """The length of z."""
        return count(self.unknowns, self.parts, Part.PENALISED)

    def _penalised_leaves(self, tree: Any) -> list[Array]:
        pairs = zip(jax.tree.leaves(tree), self.parts, strict=True)
        return [leaf for leaf, part in pairs if part is Part.PENALISED]

    def start(self) -> Float[Array, " n"]:
        """The values that the unknowns were given."""
        pairs = zip(self.factors, self._penalised_leaves(self.unknowns), strict=True)
        z = [(L.T @ coefficients).ravel() for L, coefficients in pairs]
        free = free_vector(self.unknowns, self.parts, np.float32)
        return jax.lax.stop_gradient(jnp.concatenate([*z, free]))

    def decode(self, x: Float[Array, " n"]) -> Any:
        """The unknowns at x."""
        leaves, structure = jax.tree.flatten(self.unknowns)
        factors = iter(self.factors)
        for i, part in enumerate(self.parts):
            if part is Part.PENALISED:
                z, x = jnp.split(x, [leaves[i].size])
                z = z.reshape(leaves[i].shape)
                leaves[i] = solve_triangular(next(factors), z, lower=True, trans=1)
        return with_free(jax.tree.unflatten(structure, leaves), self.parts, x)

    def __call__(self, x: Float[Array, " n"]) -> Float[Array, " n"]:
        """The gradient of ½ Σ αᵀKα in x. It is (z, 0), but moves with K while L is held."""
        coefficients = self._penalised_leaves(self.decode(x))
        changes = [
            solve_triangular(L, (K - constant(K)) @ alpha, lower=True).ravel()
            for K, L, alpha in zip(self.grams, self.factors, coefficients, strict=True)
        ]
        return x + jnp.concatenate([*changes, -x[self.penalised :]])

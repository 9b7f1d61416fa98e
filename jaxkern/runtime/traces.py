"""What a function computes now, as a pytree that compares by value and can be called later."""

import hashlib
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jaxtyping import Array

from jaxkern.core.arrays import abstract, is_traced
from jaxkern.core.statics import Static
from jaxkern.runtime.jaxprs import opened
from jaxkern.runtime.varying import evaluate_unmarked
from jaxkern.runtime.weak import flatten_weakly, weak_structure, with_functions

# Operations whose Python parameters are rules for transformations, made anew at each trace.
_WITH_RULES = "custom_jvp", "custom_vjp", "custom_vmap", "custom_lin", "checkpoint", "remat"


class Fingerprint:
    """A jaxpr's operations, their parameters and their wiring, in a form that compares by value.

    Attributes:
        opaque: Its derivative rules, which are Python and cannot be compared.
    """

    def __init__(self, jaxpr: Jaxpr):
        self.opaque: list[Any] = []
        numbers: dict[Any, int] = {}

        def declared(variables: Sequence[Any]) -> tuple:
            for variable in variables:
                numbers[variable] = len(numbers)
            return tuple(variable.aval for variable in variables)

        def used(atoms: Sequence[Any]) -> tuple:
            return tuple(
                (atom.aval, contents(atom.val)) if isinstance(atom, Literal) else numbers[atom]
                for atom in atoms
            )

        def parameters(step: Any) -> Any:
            name = step.primitive.name
            return self._value(step.params, name.startswith(_WITH_RULES) or not step.outvars)

        inputs = declared(jaxpr.constvars), declared(jaxpr.invars)
        steps = tuple(
            (step.primitive, used(step.invars), parameters(step), declared(step.outvars))
            for step in jaxpr.eqns
        )
        self._key = inputs, steps, used(jaxpr.outvars)
        self._hash = hash(self._key)

    def _value(self, value: Any, has_rules: bool) -> Any:
        """Any code but a rule, such as a callback, gives values, and so must be the same code."""
        if isinstance(value, dict):
            return tuple((name, self._value(item, has_rules)) for name, item in value.items())
        if isinstance(value, tuple | list):
            return tuple(self._value(item, has_rules) for item in value)
        if isinstance(value, Jaxpr | ClosedJaxpr):
            inner, constants = _nested(value)
            self.opaque += inner.opaque
            return inner, constants
        if isinstance(value, np.ndarray | jax.Array):
            return contents(value)
        is_code = hasattr(value, "call_wrapped") or callable(value) and not isinstance(value, type)
        if has_rules and (is_code or not isinstance(value, Hashable)):
            self.opaque.append(value)
            return type(value)
        try:
            return type(value), hash(value), value
        except TypeError:
            return id(value), Static(value)

    def __eq__(self, other: Any) -> bool:
        return type(other) is Fingerprint and self._hash == other._hash and self._key == other._key

    def __hash__(self) -> int:
        return self._hash


# JAX gives the same jaxpr for each call of a jitted function, so most are described only once.
_described: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _nested(jaxpr: Any) -> tuple[Fingerprint, tuple]:
    if jaxpr not in _described:
        constants = tuple(map(contents, getattr(jaxpr, "consts", ())))
        _described[jaxpr] = Fingerprint(getattr(jaxpr, "jaxpr", jaxpr)), constants
    return _described[jaxpr]


def contents(array: Any) -> Hashable:
    """A digest of an array's values. A tracer has none, and stands for itself."""
    if isinstance(array, jax.core.Tracer):
        return id(array)
    if isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()


# What a function computes now, as a pytree that can be called later.


class _Computation:
    """A jaxpr and the constants that are built into it. Equal ones can share compiled programs."""

    def __init__(self, jaxpr: Any, results: Any, built_in: dict[int, Any], origin: Any):
        self.jaxpr, self.results, self.built_in, self.origin = jaxpr, results, built_in, origin
        self.fingerprint = Fingerprint(jaxpr)
        self.values = tuple((i, contents(constant)) for i, constant in built_in.items())

    def __eq__(self, other: Any) -> bool:
        if type(other) is not _Computation or self.fingerprint != other.fingerprint:
            return False
        # Derivative rules are taken to agree if they are one object, or come from one function.
        rules = map(operator.is_, self.fingerprint.opaque, other.fingerprint.opaque)
        same_rules = all(rules) or self.origin == other.origin
        return same_rules and (self.results, self.values) == (other.results, other.values)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Traced(eqx.Module):
    """A function as it was when `trace` saw it. Its leaves are the arrays that it had captured."""

    computation: _Computation = eqx.field(static=True)
    copies: dict[int, Array]  # of known floats, which have no derivative
    tracers: dict[int, Array]

    def __call__(self, *args: Any) -> Any:
        """The function, for arguments with the structure and shapes that it was traced for."""
        jaxpr, known = self.computation.jaxpr, jax.lax.stop_gradient(self.copies)
        constants = self.computation.built_in | known | self.tracers
        leaves, _, functions = flatten_weakly(args)
        arrays = [constants[i] for i in range(len(constants))] + leaves
        results = evaluate_unmarked(jaxpr, *map(_like, arrays, jaxpr.invars))
        return with_functions(self.computation.results.unflatten(results), functions)

    @property
    def shapes(self) -> Any:
        """The pytree that it returns, with shapes and dtypes in place of arrays."""
        results = self.computation.jaxpr.outvars
        return self.computation.results.unflatten(abstract(result.aval) for result in results)


def captures_tracers(tree: Any) -> bool:
    """Whether any traced function in a pytree closes over a tracer."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Traced))
    return any(isinstance(node, Traced) and node.tracers for node in nodes)


def _like(array: Any, variable: Any) -> Any:
    """The array in the dtype that was traced: a pytree may have been cast since."""
    dtype = variable.aval.dtype
    return array if jax.typeof(array).dtype == dtype else jnp.asarray(array, dtype)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array | bool | int | float) else jnp.asarray(leaf)


def _copy(array: Any) -> Any:
    """JAX may have taken a NumPy array as it is, which its owner can still change."""
    return array if isinstance(array, jax.Array) else np.array(array)


def trace(fn: Callable[..., Any], *args: Any, origin: Any, build_in: bool = False) -> Traced:
    """Run `fn` on tracers shaped like `args`.

    Args:
        fn: A function of pytrees of arrays.
        args: Arrays, or their shapes and dtypes.
        origin: The user's callable that `fn` runs.
        build_in: Keep all known arrays out of the leaves, so that new values compile again.
    """
    leaves, structure, _ = flatten_weakly(args)

    def flat(*leaves: Any) -> Any:  # new each time, so that JAX has no earlier trace of it
        return jax.tree.map(_as_array, fn(*jax.tree.unflatten(structure, leaves)))

    with jax.default_matmul_precision("highest"):
        closed, results = jax.make_jaxpr(flat, return_shape=True)(*map(abstract, leaves))
    tracers, copies, built_in = {}, {}, {}
    for i, constant in enumerate(closed.consts):
        if is_traced(constant):
            tracers[i] = constant
        elif build_in or not jnp.issubdtype(constant.dtype, jnp.floating):
            built_in[i] = _copy(constant)  # an integer leaf would stop `jax.grad` of a result
        else:
            copies[i] = _copy(constant)
    code = jax.tree.map(lambda leaf: None if eqx.is_array_like(leaf) else Static(leaf), origin)
    computation = _Computation(
        opened(closed), jax.tree.structure(results), built_in, weak_structure(code)
    )
    return Traced(computation, copies, tracers)


def abstract_in(tree: Any, dtype: Any) -> Any:
    """The shapes of a pytree's arrays, with its floats in `dtype`: what `trace` needs of them."""

    def one(leaf: Any) -> jax.ShapeDtypeStruct:
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return jax.ShapeDtypeStruct(leaf.shape, dtype if is_float else leaf.dtype)

    return jax.tree.map(one, tree)

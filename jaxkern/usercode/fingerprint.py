"""When two jaxprs compute the same thing."""

import hashlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.extend.linear_util import WrappedFun


class Fingerprint:
    """A jaxpr's operations, their parameters and their wiring, in a form that compares by value.

    Attributes:
        opaque: Its derivative rules and callbacks, which are Python and cannot be compared.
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

        inputs = declared(jaxpr.constvars), declared(jaxpr.invars)
        steps = tuple(
            (step.primitive, used(step.invars), self._value(step.params), declared(step.outvars))
            for step in jaxpr.eqns
        )
        self._key = inputs, steps, used(jaxpr.outvars)
        self._hash = hash(self._key)

    def _value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return tuple((name, self._value(item)) for name, item in value.items())
        if isinstance(value, tuple | list):
            return tuple(map(self._value, value))
        if isinstance(value, Jaxpr | ClosedJaxpr):
            inner, constants = _nested(value)
            self.opaque += inner.opaque
            return inner, constants
        if isinstance(value, np.ndarray | jax.Array):
            return contents(value)
        is_code = isinstance(value, WrappedFun) or callable(value) and not isinstance(value, type)
        if is_code or not isinstance(value, Hashable):
            self.opaque.append(value)
            return type(value)
        return type(value), value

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

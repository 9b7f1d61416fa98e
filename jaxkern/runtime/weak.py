"""Users' functions, held weakly in whatever a cache may keep.

A pytree's structure holds its functions, and structures are the keys of our caches and of JAX's.
So a program gets a stand-in for each function, and its results get the function back.
"""

import contextlib
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jaxkern.core.statics import Static

T = TypeVar("T")


class StandIn:
    """Calls a function for as long as something else keeps that alive.

    Attributes:
        programs: Those that were compiled for the function. They are released when it goes.
        kept: The function, if a caller's trace may yet need it for a derivative.
    """

    def __init__(self, function: Any):
        programs: weakref.WeakSet[Any] = weakref.WeakSet()
        refer = weakref.WeakMethod if isinstance(function, types.MethodType) else weakref.ref
        self.function: Any = refer(function, lambda _: [found.release() for found in programs])
        self.programs, self.kept = programs, None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function()(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(Static(self.function()))


_stand_ins: weakref.WeakValueDictionary[Any, StandIn] = weakref.WeakValueDictionary()


def _stand_in(function: Any) -> Any:
    """The same stand-in at each call. What Python cannot refer to weakly stands for itself."""
    if isinstance(function, StandIn):
        return function
    is_method = isinstance(function, types.MethodType)  # each look-up makes a new object
    key = (id(function.__self__), id(function.__func__)) if is_method else id(function)
    found: Any = _stand_ins.get(key)
    if found is None or found.function() is None:
        found = function
        with contextlib.suppress(TypeError):
            found = _stand_ins[key] = StandIn(function)
    return found


def _map_functions(fn: Callable[[Any], Any], tree: T) -> T:
    def is_function(node: Any) -> bool:
        return type(node) is Static and callable(node.value)

    def one(node: Any) -> Any:
        return Static(fn(node.value)) if is_function(node) else node

    return jax.tree.map(one, tree, is_leaf=is_function)


_plain: set[Any] = set()  # structures that are known to hold no function


def flatten_weakly(tree: Any) -> tuple[list[Any], Any, dict[StandIn, Any]]:
    """The leaves, a structure with stand-ins, and the function behind each that is new to it."""
    leaves, structure = jax.tree.flatten(tree)
    if structure in _plain:
        return leaves, structure, {}
    functions = {}

    def one(function: Any) -> Any:
        if (found := _stand_in(function)) is not function:
            functions[found] = function
        return found

    weak = jax.tree.structure(_map_functions(one, tree))
    if not functions:
        if len(_plain) >= 1024:
            _plain.clear()
        _plain.add(structure)
    return leaves, weak, functions


def weak_structure(tree: Any) -> Any:
    """`jax.tree.structure`, with stand-ins."""
    return flatten_weakly(tree)[1]


def with_functions(tree: T, functions: dict[StandIn, Any]) -> T:
    """The pytree with these functions in place of their stand-ins."""
    if not functions:
        return tree
    return _map_functions(lambda f: functions.get(f, f) if isinstance(f, StandIn) else f, tree)

"""A user's function as a static argument that notices when the values that it reads change."""

import dataclasses
import functools
import hashlib
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Identity:
    """An object that compares by identity, and is kept alive so that its identity lasts."""

    number: int
    target: Any = dataclasses.field(compare=False)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _names(inner)


def _snapshot(value: Any, home: Any, seen: set[int]) -> Hashable:
    """What `value` holds now, following the functions that were defined in the namespace `home`."""
    if isinstance(value, int | float | str | np.generic):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, hashlib.blake2b(value.tobytes()).digest()
    inner: list[Any] = []
    if id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, dict):
            inner = [*value, *value.values()]
        elif isinstance(value, list | tuple):
            inner = list(value)
        elif isinstance(value, functools.partial):
            inner = [value.func, value.args, value.keywords]
        elif isinstance(value, types.MethodType):
            return _snapshot(value.__func__, home, seen), _snapshot(value.__self__, home, seen)
        elif isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            inner = list(getattr(value, "__dict__", {}).values())
        elif isinstance(value, types.FunctionType) and (home is None or value.__globals__ is home):
            home = value.__globals__
            inner = [home.get(name) for name in _names(value.__code__)]
            # A cell is empty, and equal to a new one, until its variable is first assigned.
            cells = value.__closure__ or ()
            inner += [cell.cell_contents for cell in cells if cell != types.CellType()]
    return _Identity(id(value), value), *(_snapshot(item, home, seen) for item in inner)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class UserFunction:
    """A user's function as a static argument of a jitted core.

    `jax.jit` would go on using the values that the function's globals had when it was traced.
    Here they are part of the key, so a changed parameter costs a compilation and no wrong answer.
    """

    function: Callable[..., Any] = dataclasses.field(compare=False)
    name: str
    key: Hashable

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def flat(self, dtype: Any, *args: Any) -> Float[Array, " m"]:
        """The pytree of arrays that the function returns, as one vector."""
        returned = self.function(*args)
        leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(returned)]
        if returned is None or any(leaf.dtype.kind in "bc" for leaf in leaves):
            found = "None" if returned is None else [leaf.dtype.name for leaf in leaves]
            raise ValueError(
                f"{self.name} returned {found}, but must return real numbers. State a == b or "
                "a >= b as a - b."
            )
        return jnp.concatenate([jnp.zeros(0, dtype), *(leaf.astype(dtype) for leaf in leaves)])


def user_function(function: Any, name: str, form: str) -> UserFunction:
    """Check that an argument can be called, as `form` shows."""
    if not callable(function):
        raise ValueError(f"{name} is {function!r}, but must be a function {form}.")
    return UserFunction(function, name, _snapshot(function, None, set()))

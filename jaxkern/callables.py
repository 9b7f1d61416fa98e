"""A user's function as pytree structure that notices when the values that it reads change.

`jax.jit` would go on using the values that a function's globals had when it was traced. Here they
are part of the cache's key, so a changed parameter costs a compilation and no wrong answer.
"""

import dataclasses
import dis
import functools
import hashlib
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

T = TypeVar("T")

# A function that logs or counts its own calls has not changed: its later states map to its first.
_first_states: dict[Hashable, Hashable] = {}


@dataclasses.dataclass(frozen=True)
class _Identity:
    """An object that compares by identity, and is kept alive so that its identity lasts."""

    number: int
    target: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=1024)
def _globals(code: types.CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = [part for part in code.co_consts if isinstance(part, types.CodeType)]
    return *names, *(name for part in inner for name in _globals(part))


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
            inner = [*map(home.get, _globals(value.__code__)), value.__defaults__]
            # A cell is empty, and equal to a new one, until its variable is first assigned.
            cells = value.__closure__ or ()
            inner += [cell.cell_contents for cell in cells if cell != types.CellType()]
    return _Identity(id(value), value), *(_snapshot(item, home, seen) for item in inner)


@jax.tree_util.register_static
class Static:
    """A function, or any other object that is no array, kept out of a pytree's leaves."""

    _watched: Any = types.FunctionType, types.MethodType, functools.partial  # others compare by ==

    def __init__(self, value: Any):
        self.value = value
        self._state = self._read()

    def _read(self) -> Hashable:
        if not isinstance(self.value, self._watched):
            return None
        state = _snapshot(self.value, None, set())
        return _first_states.get(state, state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, result = self._read(), self.value(*args, **kwargs)
        if (after := self._read()) != before:
            _first_states[after] = before
            if len(_first_states) > 256:
                del _first_states[next(iter(_first_states))]
        return result

    def __eq__(self, other: Any) -> bool:
        same = type(other) is type(self) and self._state == other._state
        return same and (self._state is not None or self.value == other.value)

    def __hash__(self) -> int:
        return hash(self._state)

    def __deepcopy__(self, memo: Any) -> "Static":
        return self

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Static, (self.value,)

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)


def refreshed(tree: T) -> T:
    """The same pytree, keyed by what its functions read now."""

    def is_static(node: Any) -> bool:
        return type(node) is Static

    return jax.tree.map(lambda x: Static(x.value) if is_static(x) else x, tree, is_leaf=is_static)


def require_callable(value: Any, name: str, form: str) -> None:
    """Refuse what cannot be called, as `form` shows."""
    if not callable(value.value if isinstance(value, Static) else value):
        raise ValueError(f"{name} is {value!r}, but must be a function {form}.")


@jax.tree_util.register_static
class UserFunction(Static):
    """A solver's argument: any callable, which compares by identity and by what it holds."""

    _watched = object

    def __init__(self, function: Callable[..., Any], name: str, form: str):
        require_callable(function, name, form)
        super().__init__(function)
        self.name = name

    def flat(self, dtype: Any, *args: Any) -> Float[Array, " m"]:
        """The pytree of arrays that the function returns, as one vector."""
        returned = self(*args)
        leaves = [jnp.ravel(jnp.asarray(leaf)) for leaf in jax.tree.leaves(returned)]
        if returned is None or any(leaf.dtype.kind in "bc" for leaf in leaves):
            found = "None" if returned is None else [leaf.dtype.name for leaf in leaves]
            raise ValueError(
                f"{self.name} returned {found}, but must return real numbers. State a == b or "
                "a >= b as a - b."
            )
        return jnp.concatenate([jnp.zeros(0, dtype), *(leaf.astype(dtype) for leaf in leaves)])

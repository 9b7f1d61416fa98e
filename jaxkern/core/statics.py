"""Values that are part of a pytree's structure, and not among its leaves."""

import contextlib
import pkgutil
import types
from typing import Any

import jax


@jax.tree_util.register_static
class StaticFloat(float):
    """A float that is part of a pytree's structure."""


@jax.tree_util.register_static
class StaticInt(int):
    """An integer or a flag that is part of a pytree's structure."""


@jax.tree_util.register_static
class StaticStr(str):
    """A string that is part of a pytree's structure."""


@jax.tree_util.register_static
class Static:
    """A function, or any other object that is no array. A function equals only itself."""

    def __init__(self, value: Any):
        self.value = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __eq__(self, other: Any) -> bool:
        if type(other) is not Static:
            return False
        # Each look-up of a method makes a new object.
        by_value = not callable(self.value) or isinstance(self.value, types.MethodType)
        return self.value is other.value or by_value and self.value == other.value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __deepcopy__(self, memo: Any) -> "Static":
        return self

    def __reduce__(self) -> tuple[Any, tuple[Any]]:
        # Pickle cannot find JAX's functions, such as jnp.log, by their names. It finds the others.
        name = f"{getattr(self.value, '__module__', '')}:{getattr(self.value, '__name__', '')}"
        if name.startswith("jax."):
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                if pkgutil.resolve_name(name) is self.value:
                    return _named, (name,)
        return Static, (self.value,)

    def __repr__(self) -> str:
        return getattr(self.value, "__name__", None) or repr(self.value)


def _named(name: str) -> Static:
    return Static(pkgutil.resolve_name(name))


def is_function(value: Any) -> bool:
    """Whether a value, or what a `Static` holds, can be called."""
    return callable(value.value if isinstance(value, Static) else value)


def require_callable(value: Any, name: str, form: str) -> None:
    """Refuse what cannot be called, as `form` shows."""
    if not is_function(value):
        raise ValueError(f"{name} is {value!r}, but must be a function {form}.")

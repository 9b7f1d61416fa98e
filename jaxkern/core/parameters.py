"""Pytrees whose leaves are hyperparameters in natural units, and the constraints on them."""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxkern.core.arrays import in_64_bit_mode, is_traced, namespace, read_only
from jaxkern.core.dates import durations_in_days
from jaxkern.core.inputs import as_numbers, on_device, require
from jaxkern.core.paths import at_path, describe
from jaxkern.core.statics import Static, StaticFloat, StaticInt, StaticStr, is_function

T = TypeVar("T")

Parameter: TypeAlias = Any
"""A field that is given as a number, a list or an array, and stored as an array."""


Frozen: TypeAlias = Callable[[Any], Any] | str | Sequence[str] | None
"""What to hold: a function that selects leaves or subtrees, or their paths."""


class Role(NamedTuple):
    """How a field was declared. Every leaf below the field shares its role."""

    positive: bool = False
    fixed: bool = False
    units: str | None = None
    max_ndim: int | None = None
    may_be_zero: bool = False  # a concrete zero is then structure, and no leaf
    may_be_none: bool = False
    may_be_function: bool = False  # whose leaves then have roles of their own
    is_length: bool = False  # in the units of x, though not started from their spread
    integer: bool = False  # annotated `int`, so a Python integer is structure
    name: str = "a parameter"
    default: float | None = None  # of a field that `fit` can start from the data

    @property
    def is_lengthscale(self) -> bool:
        """Whether it is a positive length that starts from the spread of the inputs."""
        return self.positive and self.units == "x"


class LeftOut(float):
    """The default of a field that `fit` can start from the data.

    It is stored with JAX's weak type, which every value that a user gives or a fit finds lacks. So
    the mark passes through `jit`, and is no part of a pytree's structure.
    """


def declare(role: Role, **kwargs: Any) -> Any:
    """A dataclass field with the given role; the keywords are those of `equinox.field`."""
    if role.units and type(default := kwargs.get("default")) is float:
        role, kwargs = role._replace(default=default), kwargs | {"default": LeftOut(default)}
    return eqx.field(metadata={"jaxkern": role}, **kwargs)


def positive(*, units: str | None = None, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a kernel or a mean as positive, so that `fit` trains its logarithm.

    Args:
        units: `"x"` for a length in the inputs' units, `"y2"` for a variance in the squared units
            of the targets. `fit` then also starts the field from the data's scale.
        default: The field's value when the constructor is given none.
    """
    if units not in (None, "x", "y2"):
        raise ValueError(f"units is {units!r}, but must be 'x', 'y2' or None.")
    return declare(Role(positive=True, units=units), default=default)


def fixed(*, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a kernel or a mean as data, which `fit` never trains."""
    return declare(Role(fixed=True), default=default)


def scalar(default: Any = 1.0, units: str | None = None, *, may_be_zero: bool = False) -> Any:
    """A positive field that holds one number."""
    role = Role(positive=True, units=units, max_ndim=0, may_be_zero=may_be_zero)
    return declare(role, default=default)


def amount(value: Parameter) -> Any:
    """A field that may be a structural zero, as an operand that keeps the other's precision."""
    return float(value) if isinstance(value, StaticFloat) else value


def field_role(owner: Any, field: dataclasses.Field) -> Role:
    """The role of one field of a module, with its name filled in for messages."""
    role = field.metadata.get("jaxkern", Role())
    if role.may_be_function and is_function(getattr(owner, field.name)):
        role = Role(may_be_function=True)
    return role._replace(
        name=f"{type(owner).__name__}'s {field.name}",
        integer=re.search(r"\bint\b", str(field.type)) is not None,
    )


_known_roles: dict[Any, tuple[Role, ...]] = {}


def _roles(structure: Any) -> tuple[Role, ...]:
    if (known := _known_roles.get(structure)) is not None:
        return known
    found: dict[int, Role] = {}

    def visit(node: Any, role: Role) -> None:
        for child in jax.tree.leaves(node, is_leaf=lambda x: isinstance(x, eqx.Module)):
            if not isinstance(child, eqx.Module):
                found[child] = role
                continue
            for field in dataclasses.fields(child):
                if not field.metadata.get("static"):
                    inner = role if role.fixed else field_role(child, field)
                    visit(getattr(child, field.name), inner)

    visit(tree := structure.unflatten(range(structure.num_leaves)), Role())
    known = tuple(found[i] for i in range(structure.num_leaves))
    # A structure that holds a user's function is not kept, since it would keep the function.
    if not any(map(is_function, jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, Static)))):
        if len(_known_roles) >= 1024:
            _known_roles.clear()
        _known_roles[structure] = known
    return known


def roles(tree: Any) -> tuple[Role, ...]:
    """The role of each leaf, in the order of `jax.tree.leaves`."""
    return _roles(jax.tree.structure(tree))


def map_roles(fn: Callable[[Any, Role], Any], tree: T) -> T:
    """`jax.tree.map`, with each leaf's role as a second argument."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, map(fn, leaves, _roles(structure)))


def _stored(array: Any, dtype: Any) -> Any:
    """A copy as a leaf. With JAX's 64-bit mode off, NumPy keeps the digits of a float64."""
    is_known = (
        not isinstance(array, jax.Array) or array.dtype == np.float64 and not is_traced(array)
    )
    if dtype == np.float64 and is_known and not in_64_bit_mode():
        return read_only(np.array(array, dtype))
    return on_device(array, dtype)


def _hold_leaf(leaf: Any, role: Role) -> Any:
    if isinstance(leaf, jax.Array) and not leaf.weak_type:
        return leaf
    if isinstance(leaf, bool) or isinstance(leaf, int) and role.integer:
        return StaticInt(leaf)
    if isinstance(leaf, int | float):
        return _stored(leaf, np.float64)
    if isinstance(leaf, jax.Array | np.ndarray | np.generic):
        return _stored(as_numbers(leaf, role.name) if np.ma.is_masked(leaf) else leaf, leaf.dtype)
    return StaticStr(leaf) if isinstance(leaf, str) else Static(leaf)


def is_left_out(leaf: Any, role: Role) -> bool:
    """Whether a leaf is still the default that stood in for a value that was left out."""
    is_weak = isinstance(leaf, jax.Array) and leaf.weak_type and role.default is not None
    return is_weak and (is_traced(leaf) or bool(np.all(np.asarray(leaf) == role.default)))


def hold(tree: T) -> T:
    """The same pytree with Python numbers as arrays, and with nothing else among its leaves."""
    return map_roles(_hold_leaf, tree)


def _as_declared(value: Any, role: Role) -> Any:
    if role.may_be_zero and isinstance(value, StaticFloat) or role.may_be_none and value is None:
        return value
    if isinstance(value, LeftOut) or not is_traced(value) and is_left_out(value, role):
        return jax.device_put(float(value))
    is_length = role.units == "x" or role.is_length
    array = as_numbers(durations_in_days(value) if is_length else value, role.name)
    if role.max_ndim is not None and array.ndim > role.max_ndim or array.size == 0:
        wanted = {0: "one number", 1: "one number or a vector"}.get(role.max_ndim or 0)
        raise ValueError(f"{role.name} has shape {array.shape}, but must be {wanted}.")
    if role.may_be_zero and not is_traced(array) and array.ndim == 0 and array == 0:
        return StaticFloat(0.0)
    if role.positive:
        require(
            array,
            lambda v: v >= 0 if role.may_be_zero else v > 0,
            role.name,
            "zero or positive" if role.may_be_zero else "positive",
        )
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    return _stored(array, np.float32 if is_narrow else np.float64)


def _as_field(value: Any, field: dataclasses.Field, role: Role) -> Any:
    if role.fixed:
        is_table = isinstance(value, list) or hasattr(value, "__array__")
        value = as_numbers(value, role.name) if is_table else value
    elif "jaxkern" in field.metadata and not (role.may_be_function and is_function(value)):
        return _as_declared(value, role)
    if role.integer:
        value = jax.tree.map(lambda leaf: _hold_leaf(leaf, role), value)
    return map_roles(lambda x, role: x if is_left_out(x, role) else _hold_leaf(x, role), value)


class Scales(NamedTuple):
    """What one start of `fit` is made from: the argument of a kernel's `_start`.

    Attributes:
        X: The inputs, as the kernel sees them.
        y: The targets on the scale of f, of shape `(n, p)`.
        length: The lengthscale to start from, as a share of the spread of X.
        variance: The prior variance to aim for.
        noise: The noise variance to start from, as a share of the variance of y.
        attempt: Which start this is, from 0 to 4. The last two are for a second guess, such as
            another period: one that repeats an earlier start costs nothing.
    """

    X: Array
    y: Float[Array, "n p"]
    length: Any
    variance: Any
    noise: Any
    attempt: Any = 0


class Module(eqx.Module):
    """An equinox module whose constructor checks its fields and leaves only arrays as leaves."""

    _has_second_guess: ClassVar[bool] = False  # whether `_start` reads `Scales.attempt`
    _holds_data: ClassVar[bool] = False  # whether its precision is that of data, and so a call's
    _is_answer: ClassVar[bool] = False  # whether it is rounded for a caller who works in float32

    def __check_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)  # equinox leaves a default with `init=False` unset
            if not field.metadata.get("static"):
                value = _as_field(value, field, field_role(self, field))
            object.__setattr__(self, field.name, value)
        self._check()

    def _check(self) -> None:
        """Refuse fields that do not go together. They have been converted by now."""

    def _start(self, scales: Scales) -> Self:
        """The module with the values that `fit` starts from, in the same structure and shapes."""
        values = {}
        for field in dataclasses.fields(self):
            value, role = getattr(self, field.name), field_role(self, field)
            if role.positive and role.units and eqx.is_array(value):
                values[field.name] = _natural_value(value, role.units, scales)
            elif not role.fixed and not field.metadata.get("static"):
                values[field.name] = start(value, scales)
        return replace(self, **values)

    def __hash__(self) -> int:
        # Arrays have no hash, and `jax.jit(f)` needs one of a kernel or a function.
        return id(self) if jax.tree.leaves(self) else hash(type(self))

    def __repr__(self) -> str:
        return describe(self)


def _natural_value(given: Array, units: str, scales: Scales) -> Array:
    xp, X = namespace(given, scales.X), scales.X.astype(given.dtype)
    if units == "x":
        # Either way, two typical points are √2 / scales.length lengthscales apart.
        squares = xp.var(X - X[0], axis=0)
        squares = squares * squares.size if given.shape == squares.shape else xp.sum(squares)
        value = scales.length * xp.sqrt(squares)
    else:
        value = xp.mean(xp.sum(X**2, axis=1)) if units == "x2" else scales.variance
    return xp.where(value > 0, value, given).astype(given.dtype)


def start(tree: T, scales: Scales) -> T:
    """Start every module in a pytree from the data's scales."""

    def one(node: Any) -> Any:
        return node._start(scales) if isinstance(node, Module) else node

    return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, Module))


def modules_in(tree: Any) -> list[Module]:
    """All the modules in a pytree, at any depth."""
    found: list[Any] = []
    jax.tree.leaves(tree, is_leaf=lambda node: bool(found.append(node)))  # type: ignore[func-returns-value]
    return [node for node in found if isinstance(node, Module)]


def replace(module: T, **values: Any) -> T:
    """A copy of a module with some fields replaced, without running its constructor."""
    copy = object.__new__(type(module))
    copy.__dict__.update(module.__dict__, **values)
    return copy


def checked(tree: T) -> T:
    """Refuse bad concrete leaves, which an optimiser or `tree_at` can put past a constructor.

    Call it in a public function; `cast` in the jitted core deals with traced leaves.
    """
    tree = hold(tree)
    for leaf, role in zip(jax.tree.leaves(tree), roles(tree), strict=True):
        if role.positive:
            require(leaf, lambda v: (v >= 0) & (v < np.inf), role.name, "positive and finite")
        elif role.units:
            require(leaf, np.isfinite, role.name, "finite")
    return tree


def cast(tree: T, dtype: Any) -> T:
    """The pytree with its floats in `dtype`, and NaN where a positive leaf is negative."""

    def one(leaf: Any, role: Role) -> Any:
        if not eqx.is_inexact_array(leaf):
            return leaf
        leaf = leaf if leaf.dtype == dtype and not is_traced(leaf) else leaf.astype(dtype)
        if not role.positive or not is_traced(leaf) and np.all(np.asarray(leaf) >= 0):
            return leaf
        return leaf * namespace(leaf).where(leaf >= 0, 1, np.nan).astype(dtype)

    return map_roles(one, tree)


def trainable(tree: Any, frozen: Frozen = None) -> tuple[bool, ...]:
    """For each leaf, whether it is a float that is neither fixed nor selected by `frozen`."""
    leaves, structure = jax.tree.flatten(tree)
    marks = [object() for _ in leaves]
    held = set()
    if frozen is not None and not callable(frozen):
        paths, marked = (
            frozen if isinstance(frozen, list | tuple | set) else [frozen],
            jax.tree.unflatten(structure, marks),
        )
        held = set(jax.tree.leaves([at_path(marked, path, "frozen") for path in paths]))
    elif frozen is not None:
        mend = "frozen must select leaves or subtrees, as in frozen=lambda gp: gp.kernel.period"
        entry = (
            "An array is held whole: to hold one column's lengthscale, give fit equal bounds for "
            "it, or give that column a kernel of its own, as in Columns(RBF(), [0])."
        )
        try:
            held = set(jax.tree.leaves(frozen(jax.tree.unflatten(structure, marks))))
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"{mend}, but it failed with: {error}. {entry}") from error
        if not held <= set(marks):
            raise ValueError(f"{mend}, but it gave {held - set(marks)}.")
    return tuple(
        eqx.is_inexact_array(leaf) and not role.fixed and mark not in held
        for leaf, role, mark in zip(leaves, _roles(structure), marks, strict=True)
    )


def unconstrain(model: T) -> T:
    """The same pytree with its positive leaves in logarithms, for your own loop or sampler.

    Example:
        ```python
        raw = jk.unconstrain(jk.RBF(lengthscale=2.0))  # raw.lengthscale is log 2
        kernel = jk.constrain(raw)
        ```
    """
    return map_roles(lambda leaf, role: jnp.log(leaf) if role.positive else leaf, checked(model))


def constrain(raw: T) -> T:
    """The inverse of `unconstrain`: a model in natural units."""
    return map_roles(lambda leaf, role: jnp.exp(leaf) if role.positive else leaf, raw)


def log_jacobian(raw: Any) -> Float[Array, ""]:
    """log |det ∂constrain(raw)/∂raw|, which turns a density of the model into one of `raw`."""
    pairs = zip(jax.tree.leaves(raw), roles(raw), strict=True)
    return jnp.asarray(sum((jnp.sum(leaf) for leaf, role in pairs if role.positive), 0.0))


def reset_hooks(cls: type, base: type, changed: str, hooks: tuple[str, ...]) -> None:
    """Give `cls` the defaults of `base` for the hooks that are older than its method `changed`."""

    def age(name: str) -> float:
        return next((i for i, owner in enumerate(cls.__mro__) if name in vars(owner)), math.inf)

    for hook in hooks:
        if age(hook) > age(changed):
            setattr(cls, hook, vars(base)[hook])

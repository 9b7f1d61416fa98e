"""Precision follows the data: float64 inside a public call, whatever JAX's 64-bit mode.

With the mode off, a call on anything but float32 arrays turns it on for its own length. A float64
array of JAX's would make the caller's code warn, so none leaves: numbers are rounded to float32,
and models and results keep their digits in NumPy.

JAX differentiates, batches and lowers traced operations after the call has returned, and would
truncate them then. So under a transformation the call is one operation, whose rules each turn the
mode on again.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.experimental
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern.core.arrays import in_64_bit_mode, is_traced, on_host, read_only, to_device
from jaxkern.core.parameters import Module
from jaxkern.runtime.jaxprs import opened
from jaxkern.runtime.pinning import Result

T = TypeVar("T")

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64  # before JAX 0.8
_core: Any = jax.extend.core if hasattr(jax.extend.core, "take_current_trace") else jax.core
take_current_trace = _core.take_current_trace


def in_float64() -> contextlib.AbstractContextManager[Any]:
    """The 64-bit mode, except on a TPU, which emulates float64 and is left as its user set it."""
    return contextlib.nullcontext() if jax.default_backend() == "tpu" else enable_x64(True)


def in_callers_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's Python function, which will run in the mode that holds now."""
    return enable_x64(in_64_bit_mode())(function)


def follows_data(fn: Any = None, /, *, rounds: bool = True) -> Any:
    """Make a public function work in the precision of its data.

    Args:
        fn: The function.
        rounds: Whether its plain arrays are answers. Otherwise they are inputs to later calls, and
            keep their digits.
    """
    if fn is None:
        return functools.partial(follows_data, rounds=rounds)

    @functools.wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        if in_64_bit_mode() or _asks_for_float32((args, kwargs)):
            return fn(*args, **kwargs)
        if _is_transformed():
            return _as_one_operation(lambda: _traced_for_caller(fn(*args, **kwargs)))
        with in_float64():
            return _for_caller(fn(*args, **kwargs), rounds)

    return run


def _asks_for_float32(arguments: Any) -> bool:
    """Whether all the data are float32 arrays. A model has no say, and a result has its own."""

    def agrees(node: Any) -> bool:
        if isinstance(node, Module):
            arrays = jax.tree.leaves(node) if node._holds_data else []
            return all(array.dtype != np.float64 for array in arrays)
        if eqx.is_array(node):
            return node.dtype in (np.float32, bool)
        return isinstance(node, bool | str) or callable(node)

    nodes = jax.tree.leaves(arguments, is_leaf=lambda node: isinstance(node, Module))
    return jax.default_backend() == "tpu" or all(map(agrees, nodes))


def _is_transformed() -> bool:
    """Whether this runs under `jit`, `grad` or the like. A tracer may hide in a user's closure."""
    with take_current_trace() as current, jax.core.eval_context(), take_current_trace() as plain:
        return current is not plain


def _is_wide(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.dtype in (np.float64, np.int64, np.uint64)


def _narrow(leaf: Any) -> Any:
    return leaf.astype(f"{leaf.dtype.kind}4")


def _outside(leaf: Any) -> Any:
    if not leaf.weak_type or leaf.ndim:
        return read_only(leaf)
    with enable_x64(False):  # a default that was left out stays one
        return jax.device_put(leaf.item())


def _for_caller(result: T, rounds: bool) -> T:
    """A known result, with float32 for its answers and NumPy's float64 for the rest."""

    def kept(node: Any) -> Any:
        return jax.tree.map(lambda leaf: _outside(leaf) if _is_wide(leaf) else leaf, node)

    def one(node: Any) -> Any:
        is_answer = node._is_answer if isinstance(node, Module) else rounds and _is_wide(node)
        if not is_answer or not _fits_float32(node):
            return kept(node)
        return jax.tree.map(
            lambda a: jax.device_put(_narrow(np.asarray(a))) if _is_wide(a) else a, node
        )

    return jax.tree.map(one, result, is_leaf=lambda node: isinstance(node, Module))


def _fits_float32(answer: Any) -> bool:
    """Whether it is within float32's range, and is no small variation on a large offset."""
    known = getattr(answer, "_known", None)
    values, variance = map(np.asarray, (known.mean, known.variance) if known else (answer, 0))
    finite, info = values[np.isfinite(values)], np.finfo(np.float32)
    size, widest = abs(finite).max(initial=0), variance.max(where=variance < np.inf, initial=0)
    if any(v > info.max or 0 < v < info.tiny / info.eps for v in (size, widest)):
        return False
    spread = np.ptp(finite) + widest**0.5 if finite.size else 0
    return not (size > 1e4 and 0 < spread < 1e3 * info.eps * size)


def _traced_for_caller(result: T) -> T:
    """NumPy cannot hold a traced array. A `Result` keeps float64, for the calls that take it."""

    def one(node: Any) -> Any:
        return _narrow(node) if _is_wide(node) else node

    return jax.tree.map(one, result, is_leaf=lambda node: isinstance(node, Result))


_call = Primitive("in_float64")
_call.multiple_results = True


def _as_one_operation(compute: Callable[[], T]) -> T:
    """`compute()`, as an operation on the tracers that it reads."""
    others: Any = None

    def arrays() -> Any:
        nonlocal others
        found, others = eqx.partition(compute(), eqx.is_array)
        return found

    with enable_x64(True):
        closed, shapes = jax.make_jaxpr(arrays, return_shape=True)()
    # Known arrays stay inside, since JAX would round NumPy's on their way to an operation.
    jaxpr = opened(closed)
    traced = [constant for constant in closed.consts if is_traced(constant)]
    known = [None if is_traced(constant) else constant for constant in closed.consts]

    def run(*operands: Any) -> list[Any]:
        with enable_x64(True):
            return _evaluated(jaxpr, *_filled(known, operands))

    return eqx.combine(_bound(run, traced, closed, shapes), others)


def _bound(run: Any, operands: list[Any], closed: Any, shapes: T) -> T:
    """The operation that calls `run`, whose results are those of this jaxpr."""
    given, types = tuple(operand.dtype for operand in operands), tuple(closed.out_avals)
    results = _call.bind(
        *operands, run=run, given=given, types=types, side_effects=frozenset(closed.effects)
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def deferred(fn: Callable[..., T], *args: Any) -> T:
    """`fn(*args)` for a driver and arguments that carry no derivative.

    A call is traced to be differentiated, even outside `jit`. As one operation, the driver meets
    known values again when that trace is run, and so its loop needs no compilation.
    """
    if on_host(args) or not in_64_bit_mode():
        return fn(*args)
    leaves, structure = jax.tree.flatten(args)
    traced, known = list(filter(is_traced, leaves)), [None if is_traced(a) else a for a in leaves]

    def compute(*operands: Any) -> T:
        return fn(*structure.unflatten(_filled(known, operands)))  # type: ignore[attr-defined]

    def run(*operands: Any) -> list[Any]:
        with enable_x64(True):
            pairs = zip(jax.tree.leaves(compute(*operands)), closed.out_avals, strict=True)
            return to_device([result.astype(kind.dtype) for result, kind in pairs])

    closed, shapes = jax.make_jaxpr(compute, return_shape=True)(*traced)
    return _bound(run, traced, closed, shapes)


def _evaluated(jaxpr: Any, *values: Any) -> list[Any]:
    """Its results. In an older JAX, a tracer of a Python number has another dtype in each mode."""
    values = tuple(
        a if getattr(a, "dtype", v.aval.dtype) == v.aval.dtype else a.astype(v.aval.dtype)
        for v, a in zip(jaxpr.invars, values, strict=True)
    )
    return jax.core.eval_jaxpr(jaxpr, [], *values)


def _filled(values: list[Any], others: Any) -> list[Any]:
    """The values, with the others in the places of None."""
    rest = iter(others)
    return [next(rest) if value is None else value for value in values]


def _typed(operands: Any, given: tuple) -> list[Any]:
    """A tracer may stand for a number or NumPy's array, whose dtype the mode would change."""
    pairs = zip(operands, given, strict=True)
    return [np.asarray(a, dtype) if _is_untyped(a) else a for a, dtype in pairs]


def _is_untyped(operand: Any) -> bool:
    return not isinstance(operand, jax.Array | ad.Zero | ad.UndefinedPrimal)


def _jvp(primals: Any, tangents: Any, *, run: Any, given: tuple, types: tuple, **_: Any) -> tuple:
    primals, tangents = _typed(primals, given), _typed(tangents, given)
    moves = [type(tangent) is not ad.Zero for tangent in tangents]
    held = [None if move else primal for primal, move in zip(primals, moves, strict=True)]
    moving, changes = (
        [a for a, move in zip(c, moves, strict=True) if move] for c in (primals, tangents)
    )

    def floats(*moving: Any) -> Any:
        return eqx.partition(run(*_filled(held, moving)), eqx.is_inexact_array)

    def linearised() -> Any:
        found, linear, rest = jax.linearize(floats, *moving, has_aux=True)
        # In an older JAX, `linear` holds tracers that are not among its leaves.
        closed, shapes = jax.make_jaxpr(linear, return_shape=True)(*moving)
        return found, rest, opened(closed), list(closed.consts), jax.tree.structure(shapes)

    # Two operations, so that the second is linear and can be transposed.
    found, rest, linear, constants, structure = _as_one_operation(linearised)
    zeros = [ad.Zero(kind.to_tangent_aval()) for kind in types]
    changes = _as_one_operation(lambda: _evaluated(linear, *constants, *changes))
    changes = jax.tree.unflatten(structure, changes)
    return eqx.combine(found, rest), [
        z if c is None else c for z, c in zip(zeros, changes, strict=True)
    ]


def _transpose(
    cotangents: Any, *operands: Any, run: Any, given: tuple, types: tuple, **_: Any
) -> list[Any]:
    cotangents = _typed(cotangents, tuple(kind.dtype for kind in types))
    operands = tuple(_typed(operands, given))
    held = [None if ad.is_undefined_primal(operand) else operand for operand in operands]
    linear = [operand.aval for operand in operands if ad.is_undefined_primal(operand)]

    def pull_back() -> Any:
        back = jax.linear_transpose(lambda *values: run(*_filled(held, values)), *linear)
        return back(list(map(ad.instantiate_zeros, cotangents)))

    found = iter(_as_one_operation(pull_back))
    return [next(found) if operand is None else None for operand in held]


def _batch(operands: Any, axes: Any, *, run: Any, given: tuple, types: tuple, **_: Any) -> tuple:
    operands = _typed(operands, given)
    return _as_one_operation(lambda: jax.vmap(run, tuple(axes))(*operands)), [0] * len(types)


def _lower(context: Any, *operands: Any, run: Any, **_: Any) -> Any:
    with enable_x64(True):
        return mlir.lower_fun(run, multiple_results=True)(context, *operands)


_call.def_impl(lambda *operands, run, given, **_: run(*_typed(operands, given)))
_call.def_effectful_abstract_eval(lambda *_, types, side_effects, **__: (types, side_effects))
ad.primitive_jvps[_call], ad.primitive_transposes[_call] = _jvp, _transpose
batching.primitive_batchers[_call] = _batch
mlir.register_lowering(_call, _lower)

"""The user's functions and classes inside a kernel, a mean, a model or a result.

A part is *pinned* when each piece of user code in it is wrapped in a `Replay` of its trace.
Programs get pinned parts. Users get their own objects back, and a `Result` keeps the traces beside
them. A part with no user code is never traced.
"""

import abc
import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxkern.core.arrays import to_device
from jaxkern.core.frames import Schema
from jaxkern.core.inputs import float_dtype
from jaxkern.core.parameters import Module, Role, cast, declare, fixed, replace
from jaxkern.core.statics import Static, is_function
from jaxkern.runtime.traces import Traced, trace
from jaxkern.runtime.weak import flatten_weakly, weak_structure

T = TypeVar("T")


class _Signature(NamedTuple):
    """A call of a piece's method. The structure and the types are those of `(piece, args)`.

    `args` is a pair: the keywords, and then the others.
    """

    method: str
    structure: Any
    types: tuple[jax.ShapeDtypeStruct, ...]


def _signature(piece: Any, method: str, args: tuple) -> _Signature:
    leaves, structure, _ = flatten_weakly((piece, args))
    types = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
    return _Signature(method, structure, types)


def _trace(piece: Any, method: str, args: tuple) -> Traced:
    def run(piece: Any, args: tuple) -> Any:
        return getattr(piece, method)(*args[1], **args[0])

    # A kernel's shortcuts, and a guess for any number of rows, run as they are. Their constants
    # are built in, so that new values compile again.
    build_in = method == "_guess" or getattr(piece, "_has_fast_path", False)
    return trace(run, piece, args, origin=piece, build_in=build_in)


class Traces(eqx.Module):
    """What each piece of user code computed, for the types that it was called with."""

    pieces: tuple[Any, ...] = eqx.field(static=True)  # their structures
    signatures: tuple[_Signature, ...] = eqx.field(static=True)
    traced: tuple[Traced, ...]

    def call(self, piece: Any, *args: Any, method: str = "__call__", keywords: Any = ()) -> Any:
        """`piece(*args)`, or another of its methods, as it was."""
        both = dict(keywords), args
        if (signature := _signature(piece, method, both)) not in self.signatures:
            return getattr(piece, method)(*args, **both[0])
        return self.traced[self.signatures.index(signature)](piece, both)

    @property
    def dtype(self) -> Any:
        """That of the last argument in the first call."""
        return self.signatures[0].types[-1].dtype

    def hold_for(self, piece: Any) -> bool:
        """Whether the piece still computes what was traced, and from no traced constant."""
        structure = weak_structure(piece)
        for own, signature, then in zip(self.pieces, self.signatures, self.traced, strict=True):
            if own == structure:
                shapes, args = signature.structure.unflatten(signature.types)
                now = _trace(shapes, signature.method, args)
                if then.tracers or now.computation != then.computation:
                    return False
        return True

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[type, tuple]:
        return type(None), ()  # like a file, a pickle holds the function and not its trace


@jax.tree_util.register_static
class _Recorder:
    """Stands in for `Traces` while a part is exercised, and traces each piece at its first call."""

    def __init__(self) -> None:
        self.found: dict[_Signature, tuple[Any, Traced]] = {}

    def call(self, piece: Any, *args: Any, method: str = "__call__", keywords: Any = ()) -> Any:
        both = dict(keywords), args
        if (signature := _signature(piece, method, both)) not in self.found:
            self.found[signature] = weak_structure(piece), _trace(piece, method, both)
        shapes = self.found[signature][1].shapes
        return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), shapes)

    def hold_for(self, piece: Any) -> bool:
        return False


class Replay(eqx.Module):
    """A user's callable that computes what it did when it was traced."""

    source: Any
    traces: Any = fixed()

    def __call__(self, *args: Any) -> Any:
        return self.traces.call(self.source, *args)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, tuple]:
        return operator.getitem, ((self.source,), 0)  # a pickle holds the source alone


class Result(Module):
    """What a solver or a verb made. It keeps the traces of its user code in the field `_traces`."""

    _holds_data: ClassVar[bool] = True

    @abc.abstractmethod
    def _pinned_at(self) -> tuple[Any, Any]:
        """The parts that may hold user code, and rows like those that they are called on."""


def traces_field() -> Any:
    """The field of a `Result` that keeps its traces."""
    return declare(Role(fixed=True), default=None, init=False, repr=False)


def schema_field() -> Any:
    """The field that remembers the columns of training data."""
    return declare(Role(fixed=True), default=Schema(), init=False, repr=False)


def remembering(result: T, schema: Schema) -> T:
    """The model or the result with this schema."""
    return replace(result, _schema=schema)


def is_ours(function: Any) -> bool:
    """Whether a function or a method is jaxkern's own."""
    return str(getattr(function, "__module__", "")).startswith("jaxkern.")


def is_users(node: Any) -> bool:
    """Whether a node runs code that is not jaxkern's, when called or in its `_pinned_methods`."""
    if isinstance(node, Static):
        return is_function(node)
    methods = getattr(type(node), "_pinned_methods", ("__call__",) if callable(node) else ())
    return not all(is_ours(getattr(type(node), method)) for method in methods)


def _map_pieces(fn: Callable[[Any], Any], tree: T) -> T:
    """`fn` on each piece of user code, pinned or not. A result in the tree keeps its own."""

    def is_piece(node: Any) -> bool:
        return isinstance(node, Replay) or is_users(node)

    def stops(node: Any) -> bool:
        return is_piece(node) or isinstance(node, Result) and node is not tree

    return jax.tree.map(lambda node: fn(node) if is_piece(node) else node, tree, is_leaf=stops)


@functools.lru_cache(maxsize=256)
def _survey(structure: Any) -> tuple[bool, bool]:
    found: list[Any] = []
    _map_pieces(found.append, structure.unflatten(range(structure.num_leaves)))
    is_pinned = [isinstance(piece, Replay) for piece in found]
    return not all(is_pinned), any(is_pinned)


def _has_live_code(tree: Any) -> bool:
    return _survey(weak_structure(tree))[0]


def _has_pinned_code(tree: Any) -> bool:
    return _survey(weak_structure(tree))[1]


def _wrapped(piece: Any, traces: Any) -> Any:
    if isinstance(piece, Replay):
        return piece
    return piece._replay(traces) if hasattr(piece, "_replay") else Replay(piece, traces)


def record(parts: tuple, X: Any) -> Traces | None:
    """What the user code in some kernels, means or models computes now, on rows like X."""
    if not _has_live_code(parts):
        return None
    recorder = _Recorder()

    leaves, structure, _ = flatten_weakly(_map_pieces(lambda p: _wrapped(p, recorder), parts))

    def exercise(leaves: list[Array], X: Array) -> None:
        for part in cast(structure.unflatten(leaves), float_dtype(X)):
            part._exercise(X) if hasattr(part, "_exercise") else jax.vmap(part)(X)

    rows = jax.ShapeDtypeStruct((max(1, X.shape[0]), *X.shape[1:]), X.dtype)
    jax.eval_shape(exercise, leaves, rows)
    found, recorder.found = recorder.found, {}  # caches of tree structures keep the recorder
    pieces, traced = (tuple(entry[i] for entry in found.values()) for i in (0, 1))
    return Traces(pieces, tuple(found), to_device(traced))


def pinned_to(tree: T, traces: Traces | None) -> T:
    """The tree, pinned to the traces that were recorded for it."""
    if traces is None:
        return tree

    def one(piece: Any) -> Any:
        return _wrapped(piece, traces) if weak_structure(piece) in traces.pieces else piece

    return _map_pieces(one, tree)


def pinned(part: T, X: Any) -> T:
    """A kernel or a model, pinned to what its user code computes now on rows like X."""
    return pinned_to(part, record((part,), X))


def unpinned(tree: T) -> T:
    """The tree with the user's own objects in their places."""
    if not _has_pinned_code(tree):
        return tree
    return _map_pieces(lambda piece: piece.source if isinstance(piece, Replay) else piece, tree)


def stored(result: T) -> T:
    """A result that was made of pinned parts, in the form that users get."""
    if not _has_pinned_code(result):
        return result
    found: list[Any] = []
    _map_pieces(found.append, result)
    traces = next(piece.traces for piece in found if isinstance(piece, Replay))
    return replace(unpinned(result), _traces=traces)


def retraced(result: Any) -> Any:
    """A result that keeps what its user code computes now."""
    result = replace(result, _traces=None)
    return replace(result, _traces=record(*result._pinned_at()))


def restored(result: Any) -> Any:
    """The inverse of `stored`. A result that has no traces, as after unpickling, gets new ones."""
    traces = record(*result._pinned_at()) if result._traces is None else result._traces
    return result if traces is None else pinned_to(replace(result, _traces=None), traces)

"""Saving and loading."""

import collections
import dataclasses
import dis
import functools
import hashlib
import inspect
import json
import lzma
import math
import os
import shutil
import struct
import sys
import types
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
from numpy.lib import format as npy

from jaxkern.core.arrays import is_traced
from jaxkern.core.frames import Schema
from jaxkern.core.statics import Static, StaticFloat, StaticInt, StaticStr
from jaxkern.io.names import FORMAT, NAMES, current
from jaxkern.runtime.float64 import follows_data, in_float64
from jaxkern.runtime.memory import memory_limit
from jaxkern.runtime.pinning import Replay, Result, Traces, retraced

_STATICS = {"int": StaticInt, "float": StaticFloat, "str": StaticStr}
_SEQUENCES = {"tuple": tuple, "list": list}
_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefdFD"}

Code = collections.defaultdict[str, list[Any]]  # a user's classes and functions, by name


class Refusal(Exception):
    """The end of a sentence about a file that is whole, but cannot be loaded as asked."""


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def _formula(function: Any) -> dict[str, str]:
    """What tells a lambda or a partial from another of that name, and nothing for the rest.

    Its "names" are the same in any Python. The other digest is for this Python's instructions.
    """
    inner = inspect.unwrap(function)
    while isinstance(inner, functools.partial):
        inner = inspect.unwrap(inner.func)
    name = getattr(inner, "__name__", type(inner).__name__)
    if name != "<lambda>" or not hasattr(inner, "__code__"):
        return {"names": name} if isinstance(function, functools.partial) else {}
    words = list(_words(inner.__code__))
    names = sorted({word for kind, word in words if kind == "name"})
    python = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
    digests = (hashlib.sha256(repr(part).encode()).hexdigest()[:16] for part in (names, words))
    return dict(zip(("names", python), digests, strict=True))


def _words(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """A function's instructions, without what depends on the scope that it was written in."""
    for step in dis.get_instructions(code):
        value = step.argval
        if isinstance(value, types.CodeType):
            yield from _words(value)
        elif step.opcode in dis.hasname or step.opname == "LOAD_DEREF":
            yield "name", value
        elif step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT":
            yield "constant", repr(sorted(map(repr, value)) if type(value) is frozenset else value)
        elif step.opname.startswith(("BINARY", "UNARY", "COMPARE", "POP_JUMP", "LOAD_COMMON")):
            yield step.opname, "" if "JUMP" in step.opname else step.argrepr
        elif "LOAD_FAST" in step.opname:
            used = value if isinstance(value, tuple) else [value]
            arguments = code.co_varnames[: code.co_argcount]
            yield from (("argument", str(arguments.index(v))) for v in used if v in arguments)


def _plain(value: Any) -> Any:
    """A key or a static field, with Python's scalars for NumPy's, which would load as arrays."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, np.generic) and value.dtype.kind in "biufU" else value


def encode(node: Any, arrays: list[Any], code: Code) -> Any:
    """JSON for a node. Its arrays go to `arrays`, and what only a user can supply to `code`."""
    recur, name = functools.partial(encode, arrays=arrays, code=code), type(node).__name__
    if node is None or type(node) in (bool, int, float, str, np.str_):
        return node
    if isinstance(node, jax.sharding.Mesh | Traces):  # they belong to a process
        return None
    if isinstance(node, Replay):
        return recur(node.source)
    if type(node) is Schema:
        return vars(node)
    if getattr(node, "weak_type", False) and node.shape == () and node.dtype.kind == "f":
        return {"untyped": node.item()}  # as a default that was left out is
    if eqx.is_array(node) or type(node) is complex:
        arrays.append(np.asarray(node) if type(node) is complex else node)
        return {"array": len(arrays) - 1}
    for kind, static in _STATICS.items():
        if type(node) is static:
            return {"static": kind, "value": node}
    if type(node) is Static:
        return {"held": recur(node.value)}
    if type(node) in _SEQUENCES.values():
        return {"sequence": name, "items": [recur(item) for item in node]}
    if type(node) is dict:
        return {"dict": [[recur(_plain(key)), recur(node[key])] for key in sorted(node)]}
    if isinstance(node, eqx.Module):
        own, name, fields = type(node) in NAMES, NAMES.get(type(node), name), {}
        if not own:
            code[name].append(node)
        for field in dataclasses.fields(node):
            value = getattr(node, field.name)
            fields[field.name] = recur(_plain(value) if field.metadata.get("static") else value)
        return {"class": name, "own": own, "fields": fields}
    children, structure = _children(node)
    name = getattr(node, "__name__", name)
    code[name].append(node)
    is_leaf = jax.tree_util.treedef_is_leaf(structure) and structure.num_leaves == 1
    entry = {"code": name, "children": None if is_leaf else [recur(child) for child in children]}
    return entry | ({"formula": formula} if (formula := _formula(node)) else {})


def _storable(array: Any) -> np.ndarray:
    """NumPy's form of an array that `load` can give back as it was."""
    if np.ma.is_masked(array) or str(getattr(array.dtype, "name", "")) not in _DTYPES:
        kind = "masked values" if np.ma.is_masked(array) else array.dtype
        raise ValueError(
            f"obj holds an array of {kind}, but a file takes arrays of booleans, integers, "
            "float16, float32, float64 or complex numbers. Cast it, or make it a list."
        )
    return np.asarray(array, array.dtype.newbyteorder("="))


def _read_array(archive: zipfile.ZipFile, unread: set[str], index: int) -> jax.Array:
    """A member's array. Each is read once, and only if it has the bytes that its shape needs."""
    if (name := f"{index}.npy") not in unread:
        raise ValueError(f"its member {name} is missing, or is named twice")
    unread.remove(name)
    with archive.open(name) as member:
        is_short = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(
            member
        )
        if math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
            raise ValueError(f"its member {name} is too short for the shape {shape}")
        member.seek(0)
        array = npy.read_array(member, allow_pickle=False)
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow.dtype != array.dtype and (array.dtype.kind == "f" or np.any(narrow != array)):
        raise Refusal(
            f"holds {array.dtype}, which would lose digits while JAX's 64-bit mode is off. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return jax.device_put(narrow)


def _supplied(name: str, code: Code, formula: Any = None) -> Any:
    if not code[name]:
        raise Refusal(
            f"holds {name}, a class or function that is not jaxkern's, and a file carries no "
            "code. Pass like=, an object built with the same classes and functions."
        )
    found = code[name].pop(0)
    if formula and any(formula.get(key, own) != own for key, own in _formula(found).items()):
        raise Refusal(
            f"holds a {name} that is not the one in the same place of like=. Write it as it was "
            "when the file was saved. A function made by def needs only the same name."
        )
    return found


def decode(node: Any, read: Callable[[int], Any], code: Code, version: int) -> Any:
    """The inverse of `encode`, where `read` gives an array by its number."""
    recur = functools.partial(decode, read=read, code=code, version=version)
    match node:
        case {"array": index}:
            return read(index)
        case {"untyped": value}:
            return jax.device_put(float(value))
        case {"columns": _, "rows": _}:
            return Schema.from_json(**node)
        case {"static": kind, "value": value}:
            return _STATICS[kind](value)
        case {"held": value}:
            return Static(recur(value))
        case {"sequence": kind, "items": items}:
            return _SEQUENCES[kind](map(recur, items))
        case {"dict": pairs}:
            return {recur(key): recur(value) for key, value in pairs}
        case {"class": name, "own": own, "fields": fields}:
            cls = None if own else type(_supplied(name, code))
            fields = {field: recur(value) for field, value in fields.items()}
            if cls is None:
                cls, fields = current(name, fields, version)
            if set(fields) != (names := {field.name for field in dataclasses.fields(cls)}):
                raise Refusal(f"holds a {name} with fields {set(fields)}, not {names}.")
            module: Any = object.__new__(cls)
            module.__dict__.update(fields)
            # A stack of results, from `vmap`, is traced only when one of them is used.
            is_result = isinstance(module, Result) and len(module._pinned_at()[1].shape) == 2
            return retraced(module) if is_result else module
        case {"code": name, "children": items}:
            found = _supplied(name, code, node.get("formula"))
            return found if items is None else _children(found)[1].unflatten(map(recur, items))
        case dict() | list():
            raise ValueError(f"unknown entry {node!r}")
    return node


# Saving and loading: one zip file of a JSON manifest and `.npy` arrays, with no pickle.


_MANIFEST = "jaxkern.json"
# What zipfile raises depends on the byte that is wrong: it may name a cipher or a compression.
_DAMAGE: Any = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
_DAMAGE += (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError)


def _require_size(archive: zipfile.ZipFile, size: int) -> None:
    """`save` compresses nothing, so members that are far larger than their file are not its own."""
    total = sum(member.file_size for member in archive.infolist())
    if total > 16 * size:
        raise ValueError(f"its {size:,} bytes would unpack to {total:,}")
    if total > memory_limit():
        raise Refusal(f"holds {total:,} bytes, and this device has {memory_limit():,}.")


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Write a kernel, model, posterior or `KernelFunction`, or a dict or tuple of them.

    The file is self-contained, and every later release opens it. If saving fails, a file that
    was already at `path` stays whole. Of your own classes and functions, the file keeps the
    names and values but not the code; `load` takes that from `like`. A `mesh` is not kept.

    Example:
        ```python
        jk.save("kernel.jk", jk.RBF(0.5) + jk.Linear())
        kernel = jk.load("kernel.jk")
        ```
    """
    if is_traced(obj):
        raise ValueError("obj holds traced values. Call save outside jit, grad and vmap.")
    for leaf in jax.tree.leaves(obj):
        if not eqx.is_array_like(leaf) and not isinstance(leaf, str):
            raise ValueError(
                f"obj holds a {type(leaf).__name__}, but save takes kernels, models, posteriors "
                "and KernelFunctions, in the order save(path, obj)."
            )
    arrays: list[Any] = []
    code: Code = collections.defaultdict(list)
    try:
        manifest = json.dumps({"format": FORMAT, "object": encode(obj, arrays, code)})
        # A trial, so that no file is replaced by one that will not load.
        arrays = list(map(_storable, arrays))
        with in_float64():
            decode(json.loads(manifest)["object"], arrays.__getitem__, code, FORMAT)
    except (Refusal, AttributeError, LookupError, RecursionError, TypeError) as error:
        raise ValueError(f"obj could not be loaded again, and so is not saved: {error}") from error
    target = Path(path).resolve()
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
                for index, array in enumerate(arrays):
                    with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                        npy.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read what `save` wrote. No code runs from the file.

    Args:
        path: The file.
        like: Needed only if the object holds your own classes or functions: anything built with
            the same ones, such as the unfitted model. All values come from the file.

    Raises:
        ValueError: The file is cut short, damaged, foreign or of a newer format; it is larger
            than memory; or `like` lacks a class or function, or has another lambda in its place.
    """
    return _load(Path(path), like)


@follows_data(rounds=False)  # to which a Path, unlike a string, is data that may need float64
def _load(path: Path, like: Any) -> Any:
    code: Code = collections.defaultdict(list)
    encode(like, [], code)
    with open(path, "rb") as file:
        head = file.read(30 + len(_MANIFEST))
        try:
            # The manifest is the first member, and a zip file's first name begins at byte 30.
            if not head.startswith(b"PK") or head[30:] != _MANIFEST.encode():
                raise Refusal("was not written by jaxkern.save, or is cut short at its start.")
            with zipfile.ZipFile(file) as archive:
                _require_size(archive, os.fstat(file.fileno()).st_size)
                # Every byte is checked first, since a damaged header could pass for another shape.
                if (damaged := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"its member {damaged} fails the checksum")
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["format"] > FORMAT:
                    raise Refusal(
                        f"has format {manifest['format']}, and this release reads up to format "
                        f"{FORMAT}. Upgrade jaxkern."
                    )
                read = functools.partial(_read_array, archive, set(archive.namelist()))
                return decode(manifest["object"], read, code, manifest["format"])
        except Refusal as refusal:
            raise ValueError(f"{os.fspath(path)} {refusal}") from None
        except _DAMAGE as error:
            raise ValueError(f"{os.fspath(path)} is cut short or damaged: {error}") from error

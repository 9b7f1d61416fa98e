"""Saving and loading."""

import collections
import dataclasses
import functools
import json
import lzma
import os
import shutil
import struct
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkern.core.arrays import is_traced
from jaxkern.core.frames import Column, Schema
from jaxkern.core.statics import Static, StaticFloat, StaticInt, StaticStr
from jaxkern.io.names import FORMAT, NAMES, current
from jaxkern.runtime.float64 import follows_data
from jaxkern.runtime.pinning import Replay, Result, Traces, retraced

_STATICS = {"int": StaticInt, "float": StaticFloat, "str": StaticStr}


_SEQUENCES = {"tuple": tuple, "list": list}


Code = collections.defaultdict[str, list[Any]]  # a user's classes and functions, by name


class Refusal(Exception):
    """The end of a sentence about a file that is whole, but cannot be loaded as asked."""


def _children(node: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)


def encode(node: Any, arrays: list[Any], code: Code) -> Any:
    """JSON for a node. Its arrays go to `arrays`, and what only a user can supply to `code`."""
    recur, name = functools.partial(encode, arrays=arrays, code=code), type(node).__name__
    if node is None or type(node) in (bool, int, float, str):
        return node
    if isinstance(node, jax.sharding.Mesh | Traces):  # they belong to a process
        return None
    if isinstance(node, Replay):
        return recur(node.source)
    if type(node) is Schema:
        return {"columns": node.columns, "rows": node.rows}
    if eqx.is_array(node):
        arrays.append(node)
        return {"array": len(arrays) - 1}
    for kind, static in _STATICS.items():
        if type(node) is static:
            return {"static": kind, "value": node}
    if type(node) is Static:
        return {"held": recur(node.value)}
    if type(node) in _SEQUENCES.values():
        return {"sequence": name, "items": [recur(item) for item in node]}
    if type(node) is dict:
        return {"dict": [[recur(key), recur(node[key])] for key in sorted(node)]}
    if isinstance(node, eqx.Module):
        own, name = type(node) in NAMES, NAMES.get(type(node), name)
        if not own:
            code[name].append(node)
        fields = {f.name: recur(getattr(node, f.name)) for f in dataclasses.fields(node)}
        return {"class": name, "own": own, "fields": fields}
    children, structure = _children(node)
    name = getattr(node, "__name__", name)
    code[name].append(node)
    is_leaf = jax.tree_util.treedef_is_leaf(structure) and structure.num_leaves == 1
    return {"code": name, "children": None if is_leaf else [recur(child) for child in children]}


def _read_array(archive: zipfile.ZipFile, index: int) -> jax.Array:
    with archive.open(f"{index}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
    narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if narrow.dtype != array.dtype and (array.dtype.kind == "f" or np.any(narrow != array)):
        raise Refusal(
            f"holds {array.dtype}, which would lose digits while JAX's 64-bit mode is off. Call "
            'jax.config.update("jax_enable_x64", True) first.'
        )
    return jax.device_put(narrow)


def _supplied(name: str, code: Code) -> Any:
    if not code[name]:
        raise Refusal(
            f"holds {name}, a class or function that is not jaxkern's, and a file carries no "
            "code. Pass like=, an object built with the same classes and functions."
        )
    return code[name].pop(0)


def decode(node: Any, archive: zipfile.ZipFile, code: Code, version: int) -> Any:
    recur = functools.partial(decode, archive=archive, code=code, version=version)
    match node:
        case {"array": index}:
            return _read_array(archive, index)
        case {"columns": columns, "rows": rows}:
            found = (Column(name, kind, tuple(labels)) for name, kind, labels in columns or ())
            return Schema(None if columns is None else tuple(found), rows)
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
        case {"code": name, "children": None}:
            return _supplied(name, code)
        case {"code": name, "children": children}:
            return _children(_supplied(name, code))[1].unflatten(map(recur, children))
        case dict() | list():
            raise ValueError(f"unknown entry {node!r}")
    return node


# Saving and loading: one zip file of a JSON manifest and `.npy` arrays, with no pickle.


_MANIFEST = "jaxkern.json"
# What zipfile raises depends on the byte that is wrong: it may name a cipher or a compression.
_DAMAGE: Any = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError)
_DAMAGE += (KeyError, OverflowError, RuntimeError, TypeError, ValueError)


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
    manifest = {"format": FORMAT, "object": encode(obj, arrays, collections.defaultdict(list))}
    target = Path(path).resolve()
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex}.partial")
    try:
        with open(draft, "xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(_MANIFEST), json.dumps(manifest))
                for index, array in enumerate(arrays):
                    with archive.open(f"{index}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, np.asarray(array), allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@follows_data(rounds=False)
def load(path: str | os.PathLike[str], *, like: Any = None) -> Any:
    """Read what `save` wrote. No code runs from the file.

    Args:
        path: The file.
        like: Needed only if the object holds your own classes or functions: anything built with
            the same ones, such as the unfitted model. All values come from the file.

    Raises:
        ValueError: The file is cut short, damaged, foreign or of a newer format; or it holds
            float64 while JAX's 64-bit mode is off.
    """
    code: Code = collections.defaultdict(list)
    encode(like, [], code)
    with open(path, "rb") as file:
        head = file.read(30 + len(_MANIFEST))
        try:
            # The manifest is the first member, and a zip file's first name begins at byte 30.
            if not head.startswith(b"PK") or head[30:] != _MANIFEST.encode():
                raise Refusal("was not written by jaxkern.save, or is cut short at its start.")
            with zipfile.ZipFile(file) as archive:
                # Every byte is checked first, since a damaged header could pass for another shape.
                if (damaged := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"its member {damaged} fails the checksum")
                manifest = json.loads(archive.read(_MANIFEST))
                if manifest["format"] > FORMAT:
                    raise Refusal(
                        f"has format {manifest['format']}, and this release reads up to format "
                        f"{FORMAT}. Upgrade jaxkern."
                    )
                return decode(manifest["object"], archive, code, manifest["format"])
        except Refusal as refusal:
            raise ValueError(f"{os.fspath(path)} {refusal}") from None
        except _DAMAGE as error:
            raise ValueError(f"{os.fspath(path)} is cut short or damaged: {error}") from error

"""Objects as JSON, with their arrays and their user code set aside."""

import collections
import dataclasses
import functools
import zipfile
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkern.data.columns import Column
from jaxkern.data.schema import Schema
from jaxkern.io.names import NAMES, current
from jaxkern.statics import Static, StaticFloat, StaticInt, StaticStr
from jaxkern.usercode.pinning import Replay, Result, Traces, renewed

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
            return renewed(module) if is_result else module
        case {"code": name, "children": None}:
            return _supplied(name, code)
        case {"code": name, "children": children}:
            return _children(_supplied(name, code))[1].unflatten(map(recur, children))
        case dict() | list():
            raise ValueError(f"unknown entry {node!r}")
    return node

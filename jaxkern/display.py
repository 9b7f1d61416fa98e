"""Printing of a model as a short tree with its values."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxkern.errors import is_traced


def shown(value: Any, digits: int = 4) -> str:
    """A short form of any value."""
    if isinstance(value, jax.Array | np.ndarray):
        if is_traced(value) or value.size > 12 or value.ndim > 1:
            return f"{value.dtype}{list(value.shape)}"
        numbers = ", ".join(
            f"{v:.{digits}g}" if isinstance(v, float) else str(v)
            for v in np.asarray(value).ravel().tolist()
        )
        return f"[{numbers}]" if value.ndim else numbers
    if isinstance(value, dict):
        return "{" + ", ".join(f"{k!r}: {shown(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "(" + ", ".join(map(shown, value)) + ")"
    if isinstance(value, eqx.Module) and type(value).__repr__ is eqx.Module.__repr__:
        size = sum(np.size(leaf) for leaf in jax.tree.leaves(value))
        return f"{type(value).__name__}({size} numbers)"
    return repr(value)


def describe(module: eqx.Module) -> str:
    """One line for a module of plain values, and a branch for each field of any other."""
    entries: list[tuple[str, Any]] = []
    for field in dataclasses.fields(module):
        value = getattr(module, field.name)
        if field.name.startswith("_") or not field.repr:
            continue
        if isinstance(value, tuple) and value and isinstance(value[0], eqx.Module):
            entries += [(f"{field.name}[{i}]", part) for i, part in enumerate(value)]
        else:
            entries.append((field.name, value))
    lines = [type(module).__name__]
    if not any(isinstance(value, eqx.Module) for _, value in entries):
        return f"{lines[0]}({', '.join(f'{name}={shown(value)}' for name, value in entries)})"
    for i, (name, value) in enumerate(entries, start=1):
        branch, indent = ("└─ ", "   ") if i == len(entries) else ("├─ ", "│  ")
        first, *rest = shown(value).splitlines()
        lines += [f"{branch}{name}: {first}", *(indent + line for line in rest)]
    return "\n".join(lines)

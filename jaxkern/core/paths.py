"""Parameters as people read them: by name, and as a printed tree."""

import dataclasses
import difflib
import re
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import DictKey

from jaxkern.core.arrays import is_traced

ENTRY = re.compile(r"(.*?)\[(\d+(?:, ?\d+)*)\]")  # an array's path, and an index into it


def _spelled(keys: tuple) -> str:
    steps = (f".{k.key}" if isinstance(k, DictKey) else str(k) for k in keys)
    return "".join(steps).removeprefix(".")


def leaf_paths(tree: Any) -> list[str]:
    """The path of each leaf, in the order of `jax.tree.leaves`."""
    return [_spelled(keys) for keys, _ in jax.tree.leaves_with_path(tree)]


def _nodes(node: Any, keys: tuple = ()) -> Iterator[tuple[str, Any]]:
    for step, child in jax.tree.leaves_with_path(node, is_leaf=lambda other: other is not node):
        if step and not str(step[0]).startswith("._"):
            yield _spelled(keys + step), child
            yield from _nodes(child, keys + step)


def at_path(tree: Any, path: Any, name: str) -> Any:
    """The leaf or subtree with this path. A wrong one is refused with the nearest right ones."""
    nodes = dict(_nodes(tree))
    wanted = re.sub(r"""\[['"](.*?)['"]\]""", r".\1", str(path)).removeprefix(".")
    if wanted in nodes:
        return nodes[wanted]
    if (entry := ENTRY.fullmatch(wanted)) and jax.tree_util.all_leaves([nodes.get(entry[1])]):
        raise ValueError(
            f"{name} has {path!r}, but an array is held whole. To hold one entry, give fit "
            f"bounds={{{path!r}: (value, value)}}."
        )
    alike = [other for other in nodes if other.endswith("." + wanted.rpartition(".")[2])]
    nearest = dict.fromkeys(alike + difflib.get_close_matches(wanted, nodes, 3, 0))
    raise ValueError(
        f"{name} has {path!r}, which is no path here. The nearest are {list(nearest)[:4]}."
    )


# Printing of a model as a short tree with its values.


_WIDEST = 64  # columns whose values are printed
PER_COLUMN = "lengthscale", "period", "weights"  # the fields that may have a value for each column


@dataclasses.dataclass(frozen=True)
class Labelled:
    """A value for each column, which prints beside the columns' names."""

    values: Any
    names: tuple[str, ...]

    def __repr__(self) -> str:
        if is_traced(self.values) or len(self.names) > _WIDEST:
            return shown(self.values)
        return shown(dict(zip(self.names, map(np.asarray, np.asarray(self.values)), strict=True)))


def shown(value: Any, digits: int = 4, most: int = 12) -> str:
    """A short form of any value. An array with more than `most` entries shows only its shape."""
    if isinstance(value, jax.Array | np.ndarray):
        if is_traced(value) or value.size > most or value.ndim > 1:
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


def _is_branch(module: eqx.Module, value: eqx.Module) -> bool:
    return bool(jax.tree.leaves(module)) or bool(dataclasses.fields(value))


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
    texts = {name: shown(v, most=_WIDEST if name in PER_COLUMN else 12) for name, v in entries}
    if not any(isinstance(value, eqx.Module) and _is_branch(module, value) for _, value in entries):
        return f"{lines[0]}({', '.join(f'{name}={text}' for name, text in texts.items())})"
    for i, (name, text) in enumerate(texts.items(), start=1):
        branch, indent = ("└─ ", "   ") if i == len(entries) else ("├─ ", "│  ")
        first, *rest = text.splitlines()
        lines += [f"{branch}{name}: {first}", *(indent + line for line in rest)]
    return "\n".join(lines)


def with_leaves(tree: Any, source: Any) -> Any:
    """The tree, with the source's leaves at the paths that they share."""
    return jax.tree.map_with_path(dict(jax.tree.leaves_with_path(source)).get, tree)

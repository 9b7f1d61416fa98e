"""Parameters by name, such as "kernel.kernels[0].lengthscale"."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.tree_util import DictKey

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

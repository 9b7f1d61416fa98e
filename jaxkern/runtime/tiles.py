"""Work on the rows of a pytree a tile at a time, on one device or on those of a mesh."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array, Bool

from jaxkern.core.arrays import namespace, to_host

_SHARED_SIZES = (32, 64, 112, 176, 256)
SMALL = _SHARED_SIZES[-1]


def on_cpu() -> bool:
    """Whether to choose the sizes that suit a CPU. Either choice is correct on any platform."""
    return jax.default_backend() == "cpu"


def count_rows(rows: Any) -> int:
    """The length of the leading axis that all leaves share."""
    return jax.tree.leaves(rows)[0].shape[0]


def take(rows: Any, index: Any) -> Any:
    """The same rows of each leaf."""
    return jax.tree.map(lambda leaf: leaf[index], rows)


def count_devices(mesh: Mesh | None) -> int:
    """How many shares the work is split into."""
    return 1 if mesh is None else mesh.size


def to_tiles(rows: Any, size: int, mesh: Mesh | None = None, mode: str = "constant") -> Any:
    """Each leaf `(n, ...)` as `(tiles, b, ...)`, with b ≤ `size` and equal shares of tiles.

    Each device's share is padded by itself, so rows that are already split stay where they are.
    The padding is zero, or with `mode="edge"` the last row, which is valid input to any kernel.
    """
    n, devices = count_rows(rows), count_devices(mesh)
    share = -(-n // devices)
    tiles = -(-share // size)
    b = -(-share // tiles)

    def split(leaf: Array) -> Array:
        rest = leaf.shape[1:]
        if n % devices:
            # A gather, because XLA warns when it has to broadcast one row across the devices.
            beyond = "clip" if mode == "edge" else "fill"
            leaf = jnp.take(leaf, jnp.arange(devices * share), 0, mode=beyond, fill_value=0)
        padding = [(0, 0), (0, tiles * b - share)] + [(0, 0)] * len(rest)
        shares = jnp.pad(leaf.reshape(devices, share, *rest), padding, mode)
        return shares.reshape(devices * tiles, b, *rest)

    return jax.tree.map(split, rows)


def from_tiles(tiles: Any, n: int, mesh: Mesh | None = None) -> Any:
    """The inverse of `to_tiles`."""
    devices = count_devices(mesh)

    def join(leaf: Array) -> Array:
        tiles, b, *rest = leaf.shape
        shares = leaf.reshape(devices, tiles * b // devices, *rest)[:, : -(-n // devices)]
        return jax.lax.collapse(shares, 0, 2)[:n]

    return jax.tree.map(join, tiles)


def map_rows(fn: Callable[[Any], Any], rows: Any, size: int) -> Any:
    """`fn(rows)` for a row-wise `fn`, holding one tile's intermediates, under `grad` too."""
    n = count_rows(rows)
    if n <= size:
        return fn(rows)
    tiles = to_tiles(rows, size, mode="edge")
    return from_tiles(jax.lax.map(jax.checkpoint(fn, prevent_cse=False), tiles), n)


@jax.custom_jvp
def stored(values: Array, never: Bool[Array, ""]) -> Array:
    """The values, through a loop that never runs. XLA fuses across any plainer barrier.

    A kernel that is fused with the gathers around it is not vectorised, and is five times slower.
    """
    if not on_cpu():
        return values
    return jax.lax.while_loop(lambda s: s[0], lambda s: (~s[0], -s[1]), (never, values))[1]


stored.defjvp(lambda primals, tangents: (stored(*primals), tangents[0]))


def shared_size(n: int) -> int:
    """The rows to pad a small problem to, so that neighbouring sizes share one compiled program."""
    return next((size for size in _SHARED_SIZES if size >= n), n)


def pad_rows(rows: Any, size: int) -> Any:
    """The rows, with the last one repeated up to `size`: it is valid input to any function."""
    return rows if size == len(rows) else rows[np.minimum(np.arange(size), len(rows) - 1)]


def on_rows(compiled: Callable[..., Array], part: Any, X: Any, **static: Any) -> Any:
    """A row-wise program's result: in NumPy if X is, and then by a program that sizes share."""
    if namespace(X) is jnp:
        return compiled(part, X, **static)
    return to_host(compiled(part, pad_rows(X, shared_size(len(X))), **static))[: len(X)]


# Tiles of rows, shared out between the devices of a mesh. Without a mesh, one device has all.


def as_mesh(mesh: Any) -> Mesh | None:
    """A user's mesh, with axes that leave the placement of intermediate arrays to XLA."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh):
        raise ValueError(
            f"mesh is {mesh!r}, but must be None or a jax.sharding.Mesh, such as "
            'Mesh(jax.devices(), ("rows",)).'
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * mesh.devices.ndim)


def require_automatic(X: Array, mesh: Mesh | None) -> None:
    """Refuse shardings that are part of an array's type, under which rows cannot be tiled."""
    in_context = mesh is not None and jax.sharding.get_abstract_mesh().explicit_axes
    if in_context or any(jax.typeof(X).sharding.spec):
        raise ValueError(
            "X is split over, or jax.set_mesh has set, a mesh with explicit axes, which is what "
            'jax.make_mesh gives by default. Use jax.sharding.Mesh(jax.devices(), ("rows",)), '
            "whose axes are automatic."
        )


def share_out(
    fn: Callable[[Any, Any], tuple[Any, Any]], shared: Any, tiles: Any, mesh: Mesh | None
) -> tuple[Any, Any]:
    """`fn(shared, tiles)` on each device's share: its first results added, its second joined."""
    if mesh is None:
        return fn(shared, tiles)

    def local(shared: Any, tiles: Any) -> tuple[Any, Any]:
        total, results = fn(shared, tiles)
        return jax.lax.psum(total, mesh.axis_names), results

    specs = PartitionSpec(), PartitionSpec(mesh.axis_names)
    # The check of varying axes would ask every loop in a user's kernel to mark its carry.
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)(
        shared, tiles
    )


def stream(
    fn: Callable[[Any, Any], tuple[Any, Any]], shared: Any, tiles: Any, mesh: Mesh | None
) -> tuple[Any, Any]:
    """`fn(shared, tile)` for each tile: the first results added, and the second ones stacked.

    Each device holds the intermediates of one tile at a time, under `grad` too.
    """
    fn = jax.jit(fn)  # traced once, for its shapes and for the loop

    def local(shared: Any, tiles: Any) -> tuple[Any, Any]:
        def add(total: Any, tile: Any) -> tuple[Any, Any]:
            term, result = jax.checkpoint(fn, prevent_cse=False)(shared, tile)
            return jax.tree.map(jnp.add, total, term), result

        shapes = jax.eval_shape(fn, shared, jax.tree.map(lambda leaf: leaf[0], tiles))[0]
        return jax.lax.scan(add, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), shapes), tiles)

    return share_out(local, shared, tiles, mesh)

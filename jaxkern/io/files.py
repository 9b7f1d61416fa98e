"""Saving and loading: one zip file of a JSON manifest and `.npy` arrays, with no pickle."""

import collections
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

from jaxkern.errors import is_traced
from jaxkern.io.manifest import Code, Refusal, decode, encode
from jaxkern.io.names import FORMAT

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

"""The progress bar of long loops."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from jaxkern.errors import is_traced


def progress_bar(description: str, total: int | None, progress: bool | None) -> tqdm:
    """A bar on standard error, to use in a `with` block.

    With `progress=None` it appears after two seconds, in a terminal or a notebook but not in a
    pipe, and leaves nothing behind. True and False force it on and off.
    """
    if progress is not None:
        return tqdm(desc=description, total=total, disable=not progress)
    # tqdm reads `disable=None` as "unless this is a terminal", which a notebook is not.
    disable = False if "ipykernel" in sys.modules else None
    return tqdm(desc=description, total=total, disable=disable, delay=2, leave=False)


@contextlib.contextmanager
def watching(
    description: str, total: int | None, progress: bool | None, state: Any, measure: str = "loss"
) -> Iterator[Any]:
    """A function that counts a step and shows its loss, or None if there is no bar to show."""
    with progress_bar(description, total, False if is_traced(state) else progress) as bar:

        def watch(loss: Any) -> None:
            bar.set_postfix_str(f"{measure} {loss:.6g}", refresh=False)
            bar.update()

        yield None if bar.disable else watch

"""The progress bar of long loops."""

import sys

from tqdm import tqdm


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

"""Text that is no set of labels: numbers that were not parsed, and one label spelled two ways."""

import collections
import re
from collections.abc import Sequence

import numpy as np

_NUMBER = r"[-+−(]?\.?\d[-+\d\s.,'’:/eETZ)]*"  # or a date
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_PLAIN = re.compile(rf"\s*({_NUMBER}|(\w+,? )?(\d+[- ])?{_MONTH}[-,. ]+\d.*)")
_QUANTITY = re.compile(rf"\s*([-+]?[^\w\s#]\s?|[A-Z]{{3}} )?({_NUMBER})(\D{{0,12}}[23]?)")
_SAMPLE = 1000  # labels that are looked at
DECLARE = "If these are labels, declare them, as a pandas category or a polars Enum."


def listed(labels: Sequence[str | None]) -> str:
    """The first few names or labels, for a message."""
    return str(list(labels[:12]))[:-1] + (", …]" if len(labels) > 12 else "]")


def is_number(text: str) -> bool:
    """Whether this is the text of a bare number or a date."""
    return _PLAIN.fullmatch(text) is not None


def _are_quantities(labels: Sequence[str]) -> list[bool]:
    """Which are numbers, with or without a unit. An ending of one alone, as in 1st, is none."""
    matches = list(map(_QUANTITY.fullmatch, labels))
    units = collections.Counter(match[3] for match in matches if match)
    return [
        is_number(label) or bool(m and (m[1] or m[2].endswith(" ") or units[m[3]] > 1))
        for label, m in zip(labels, matches, strict=True)
    ]


def unparsed(labels: Sequence[str], counts: np.ndarray) -> str | None:
    """If most labels or most rows are numbers, the label that best shows why they are text."""
    step = 1 + len(labels) // _SAMPLE
    are_numbers = np.array(_are_quantities(labels[::step]))
    if max(are_numbers.mean(), np.average(are_numbers, weights=counts[::step])) <= 0.5:
        return None
    odd = (label for label in labels if not is_number(label))
    worst = (label for label in labels if not is_number(label) and not _QUANTITY.fullmatch(label))
    return next(worst, None) or next(odd, labels[0])


def spelled_twice(labels: Sequence[str]) -> list[str]:
    """Some labels that differ only in case or in the spaces round them, if there are any."""
    plain = list(map(str.casefold, map(str.strip, labels)))
    commonest = collections.Counter(plain).most_common(1)[0][0]
    alike = [label for label, own in zip(labels, plain, strict=True) if own == commonest]
    return alike if len(alike) > 1 else []

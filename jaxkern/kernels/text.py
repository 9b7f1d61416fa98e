"""The spectrum kernel on strings, or on any sequences of tokens."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxkern.core.inputs import as_count
from jaxkern.core.parameters import Parameter, Scales, scalar
from jaxkern.kernels.base import Kernel, with_variance
from jaxkern.kernels.categorical import MAX_CODES, as_codes, read_codes

_PAD = -1


def encode_strings(strings: Iterable[str], *, length: int | None = None) -> np.ndarray:
    """Strings as the input of `Spectrum`: a row of Unicode code points for each, padded with −1.

    No vocabulary is learnt, so strings that are encoded at different times are comparable.

    Args:
        strings: A list, array or pandas series of strings.
        length: The number of columns; by default that of the longest string. New strings need
            the length of the training rows. Padding does not change the kernel's values.

    Example:
        ```python
        X = jk.encode_strings(["banana", "bandana"], length=12)
        X_new = jk.encode_strings(["cabana"], length=X.shape[1])
        ```
    """
    whole = isinstance(strings, str | bytes) or getattr(strings, "ndim", 1) != 1
    if whole or not isinstance(strings, Iterable) or not (strings := list(strings)):
        raise ValueError(
            f"strings is {strings!r:.60}, but must be a list or one column of at least one string."
        )
    for row, string in enumerate(strings):
        if not isinstance(string, str):
            raise ValueError(
                f"strings has {string!r:.60} at row {row}, but must hold only str: decode bytes, "
                "and drop or fill missing values."
            )
    lengths = [len(string) for string in strings]
    length = max(1, *lengths) if length is None else as_count(length, "length")
    if max(lengths) > length:
        raise ValueError(
            f"strings has {max(lengths)} characters at row {np.argmax(lengths)}, but length is "
            f"{length}. Encode the training strings and these with a larger length, or cut them."
        )
    rows = np.full((len(strings), length), _PAD, np.int32)
    for codes, string in zip(rows, strings, strict=True):
        codes[: len(string)] = list(map(ord, string))
    return rows


def _number_windows(tokens: Int[Array, "n L"], k: int) -> Int[Array, "n L"]:
    """For the k tokens from each place on, a number in 1…n·L that only equal windows share.

    Windows that hold padding get 0. Numbering by a sort is exact, which a hash would not be.
    """
    padded = jnp.pad(tokens, ((0, 0), (0, k - 1)), constant_values=_PAD)
    windows = [padded[:, i : i + tokens.shape[1]].reshape(-1) for i in range(k)]
    *columns, places = jax.lax.sort([*windows, jnp.arange(tokens.size)], num_keys=k)
    ordered = jnp.stack(columns)
    differs = jnp.any(ordered != jnp.roll(ordered, 1, axis=1), axis=0).at[0].set(True)
    numbers = jnp.cumsum(differs, dtype=jnp.int32) * jnp.all(ordered != _PAD, axis=0)
    return jnp.zeros_like(numbers).at[places].set(numbers).reshape(tokens.shape)


def _matches(one: Int[Array, " L"], others: Int[Array, "*n L"], size: int, dtype: Any) -> Array:
    """How many pairs of equal windows `one` has with each of `others`, in linear time."""
    counts = jnp.zeros(size + 1, dtype).at[one].add((one > 0).astype(dtype))
    return jnp.sum(counts[others], axis=-1)


class Spectrum(Kernel):
    """variance · Σₛ countₛ(x)·countₛ(z), over all sequences s of k consecutive tokens.

    Inputs come from `encode_strings`, or are your own rows of token numbers, padded with −1. A
    pair of rows costs time in proportion to their length, whatever the size of the alphabet. A
    row with fewer than k tokens has the value zero with every row.

    Attributes:
        k: The length of the sequences, a static positive integer.
        variance: The factor in front.
        normalized: Scale each row's counts to unit norm, so that long strings do not dominate.

    Example:
        ```python
        X = jk.encode_strings(["banana", "bandana", "cabana"])
        K = jk.gram(jk.Spectrum(2), X)  # K[0, 0] is 1 + 4 + 4, from "ba", "an" and "na"
        ```
    """

    k: int = eqx.field(static=True, default=3, converter=lambda k: as_count(k, "k"))
    variance: Parameter = scalar(units="y2")
    normalized: bool = eqx.field(static=True, default=False, kw_only=True, converter=bool)

    _smoothness: ClassVar[int] = 0

    _reads_tokens: ClassVar[bool] = True

    def check_inputs(self, X: Any, name: str = "X") -> Array:
        """Rows of token numbers, padded with −1."""
        if not isinstance(X, jax.Array) and any(
            isinstance(entry, str) for entry in np.asarray(X, object).flat[:1]
        ):
            raise ValueError(f"{name} holds text. Turn it into rows with encode_strings({name}).")
        rule = f"a token: a whole number from 0 to {MAX_CODES - 1:,}, or {_PAD} for padding"
        return as_codes(X, name, rule, MAX_CODES, _PAD)

    def _own_matches(self, tokens: Array) -> Float[Array, " n"]:
        def one(row: Array) -> Array:
            numbers = _number_windows(row[None], self.k)[0]
            return _matches(numbers, numbers, len(row), self.variance.dtype)

        return jax.vmap(one)(tokens)

    def _features(self, X: Array) -> Any:
        tokens, factor = read_codes(X, self.variance.dtype, MAX_CODES, _PAD)
        if self.normalized:
            factor /= jnp.sqrt(jnp.maximum(self._own_matches(tokens), 1))
        return tokens, factor

    def _block(self, F: Any, G: Any) -> Array:
        (X, left), (Z, right) = F, G
        if len(X) > len(Z):
            return self._block(G, F).T
        numbers = _number_windows(jnp.vstack([X, Z]), self.k)
        ours, theirs = numbers[: len(X)], numbers[len(X) :]
        counts = jax.lax.map(lambda row: _matches(row, theirs, numbers.size, left.dtype), ours)
        return self.variance * counts * left[:, None] * right

    def _diagonal(self, F: Any) -> Array:
        tokens, factor = F
        return self.variance * self._own_matches(tokens) * factor**2

    def _start(self, scales: Scales) -> Self:
        return with_variance(self, scales)

"""The unit cube in which every search runs, with the places that its discrete variables allow."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxkern.bayesopt.variables import Variable
from jaxkern.host import namespace


@dataclasses.dataclass(frozen=True)
class Cube:
    """A column for each variable. Points may be traced only where all variables are `Real`."""

    variables: tuple[Variable, ...]

    @property
    def real(self) -> Bool[np.ndarray, " d"]:
        """Which variables are continuous."""
        return np.array([variable._codes is None for variable in self.variables])

    @property
    def ordered(self) -> Bool[np.ndarray, " d"]:
        """Which variables have values between their values."""
        return np.array([variable._is_ordered for variable in self.variables])

    @property
    def owners(self) -> np.ndarray:
        """The variable that each column of `features` is about."""
        widths = [variable._features(np.zeros(1)).shape[1] for variable in self.variables]
        return np.repeat(np.arange(len(widths)), widths)

    def of(self, codes: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The places of some codes."""
        return np.stack([v._to_unit(x) for v, x in zip(self.variables, codes.T, strict=True)], 1)

    def codes(self, U: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """The codes that are nearest to some places."""
        return np.stack([v._from_unit(u) for v, u in zip(self.variables, U.T, strict=True)], 1)

    def snapped(self, U: Any) -> Any:
        """The nearest places that the variables can take."""
        return U if self.real.all() else np.where(self.real, U, self.of(self.codes(U)))

    def features(self, U: Any) -> Any:
        """What the model sees: ordered variables as they are, and a column for each category."""
        if self.ordered.all():
            return U
        pairs = zip(self.variables, U.T, strict=True)
        return namespace(U).hstack([variable._features(u) for variable, u in pairs])

    def unvisited(self, U: Any, visited: Any) -> Float[np.ndarray, "m d"]:
        """A place that is not among the visited rows of U: one row if the space is finite and has
        such a place, and otherwise none."""
        found = []
        if not self.real.any():
            seen = set(map(tuple, self.codes(U[visited])))
            # More values of one variable than there are visits always hold a new one.
            axes = [(variable._codes or ())[: len(seen) + 1] for variable in self.variables]
            found = list(
                itertools.islice((x for x in itertools.product(*axes) if x not in seen), 1)
            )
        return self.of(np.array(found, float).reshape(-1, len(self.variables)))

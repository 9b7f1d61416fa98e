"""The prior of `infer`, as a density of the coordinates that `fit` searches.

It is computed on the host and added to `fit`'s loss, so that no further program is compiled.

With u = log(value / centre), a positive parameter has the log density
a·u − (a + b)·log(1 + (a / b)·eᵘ). That peaks at the centre, and falls by at most a nats for each
factor of e below it and b above, so the data can always overrule it.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.sparse

from jaxkern.core.parameters import Role, modules_in, replace
from jaxkern.fitting.bounds import Opened
from jaxkern.fitting.objective import Coordinates, Problem, ravel
from jaxkern.fitting.starts import from_data
from jaxkern.means import LinearMean
from jaxkern.optimise.lbfgs import Loss

Vector = Any  # NumPy's, which the methods of `Coordinates` take for JAX's

_SLOPES = {
    "y2": (0.5, 1.5),  # a standard deviation is half of a Student's t with 3 degrees of freedom
    "x": (1.5, 1.0),
}
_OTHER_SLOPES = 1.0, 1.0
_REAL_SCALE = 2.5  # of the Student's t of any other parameter, in the data's units
_FAR = 1e300  # where a leaf without bounds has them
_STEP = 1e-4  # of the differences that give the gradient


def _is_noise(_: Any, role: Role) -> bool:
    return role.positive and role.name.endswith("noise_variance")


def _slopes(role: Role) -> tuple[float, float]:
    return _SLOPES.get(role.units or "", _OTHER_SLOPES)


class Prior(NamedTuple):
    """A density that is a product over the coordinates, each taken in natural units or logarithms.

    Attributes:
        coordinates: Those of the problem.
        centre: The coordinates that the data's scales suggest.
        positive: Whether each is a logarithm.
        slopes: a and b, for those.
        floor: What holds a noise variance off zero, where the Gram matrix would be singular.
        flat: Whether each has a flat prior, as inducing points and a mean's coefficients may.
        box: The bounds on all of them, or None.
        unscaled: The matrix that takes coordinates to unconstrained values, as bounds see them.
        is_weak: False if the loss holds a user's prior, which needs only the Jacobian.
    """

    coordinates: Coordinates
    centre: Vector
    positive: Vector
    slopes: tuple[Vector, Vector]
    floor: Vector
    flat: Vector
    box: Opened | None
    unscaled: Any
    is_weak: bool

    @classmethod
    def of(cls, problem: Problem, flat_mean: bool) -> Self:
        """The prior for a problem on the host, whose boxes are `Opened`."""
        coordinates = Coordinates.of(problem)

        def each(value: Any) -> Vector:
            return np.asarray(coordinates.each(value), float)

        # The first start has lengthscales of the inputs' spread, and a tenth of y's as noise.
        unbounded = replace(problem, boxes=())
        is_noise = each(_is_noise)
        centre = from_data(unbounded, Coordinates.of(unbounded), 0)[0] + is_noise * np.log(10)
        slopes = each(lambda _, role: _slopes(role)[0]), each(lambda _, role: _slopes(role)[1])
        floor = is_noise * problem.data.y.size / 2 * np.finfo(problem.dtype).eps ** 0.55
        positive = each(lambda _, role: role.positive) > 0
        is_mean, units = within(coordinates, "mean"), np.asarray(coordinates.units, float)
        flat = within(coordinates, "inference") | is_mean & flat_mean
        unscaled = scipy.sparse.diags_array(units).tolil()
        # An intercept's coordinate is taken at the data's centre, and so depends on the slopes.
        if any(isinstance(part, LinearMean) for part in modules_in(coordinates.template.mean)):
            for j in np.flatnonzero(is_mean):
                column = ravel(coordinates.raw(np.eye(1, len(units), j)[0]), units)  # type: ignore[arg-type]
                unscaled[is_mean, j] = column[is_mean]
        box, is_weak = _joined(problem, coordinates), problem.log_prior is None
        parts = positive, slopes, floor, flat, box, unscaled.tocsr(), is_weak
        return cls(coordinates, centre, *parts)

    def values(self, points: Vector) -> Vector:
        """Rows of coordinates, in natural units."""
        raw = points @ self.unscaled.T
        raw = raw if self.box is None else self.box.folded(raw)
        return np.where(self.positive, np.exp(raw), raw)

    def _terms(self, raw: Vector) -> Vector:
        """What bounds and positive parameters add to the log density, for rows of values."""
        jacobian = 0 if self.box is None else self.box.log_slope(raw)
        raw = raw if self.box is None else self.box.folded(raw)
        if not self.is_weak:
            return jacobian + self.positive * raw
        (a, b), u = self.slopes, raw - self.centre * self.coordinates.units
        shape = a * u - (a + b) * np.logaddexp(0, u + np.log(a / b))
        return jacobian + self.positive * (shape - self.floor * np.exp(np.minimum(-u, 100)))

    def added_to(self, loss: Loss) -> Loss:
        """The loss less the log density, but for a constant."""
        step, back = _STEP * np.asarray(self.coordinates.units, float), self.unscaled.T
        steps, is_real = np.outer([-1, 0, 1], step), ~self.positive & ~self.flat & self.is_weak

        def total(x: Any) -> Any:
            value, error, gradient = loss(x)
            behind, here, ahead = self._terms(self.unscaled @ x + steps)
            apart = is_real * (x - self.centre)
            spread = 3 * _REAL_SCALE**2 + apart**2
            density = here.sum() - 2 * np.log(spread / (3 * _REAL_SCALE**2)).sum()
            slope = back @ ((ahead - behind) / (2 * step)) - 4 * apart / spread
            return value - x.dtype.type(density), error, gradient - slope.astype(x.dtype)

        return total


def within(coordinates: Coordinates, field: str) -> Vector:
    """Whether each coordinate belongs to this field of the model."""

    def one(path: Any, leaf: Any) -> Vector:
        return np.full(leaf.shape, path[0].name == field)

    return ravel(jax.tree.map_with_path(one, coordinates.template), coordinates.centre) > 0


def _joined(problem: Problem, coordinates: Coordinates) -> Opened | None:
    """The boxes of all the leaves as one, in which the bounds that were not given are far away."""
    if not any(problem.boxes):
        return None
    leaves = jax.tree.leaves(coordinates.template)
    each = [box[1:] if box else (-_FAR, _FAR, 1) for box in problem.boxes]
    lower, upper, margin = (
        np.concatenate(
            [np.broadcast_to(v, x.shape).ravel() for v, x in zip(part, leaves, strict=True)],
            dtype=float,
        )
        for part in zip(*each, strict=True)
    )
    return Opened((lower, upper), lower, upper, margin)  # type: ignore[arg-type]

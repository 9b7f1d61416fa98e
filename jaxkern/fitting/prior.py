"""The prior of `infer`, as a density of the coordinates that `fit` searches.

It is computed on the host and added to `fit`'s loss, so that no further program is compiled.

With u = log(value / centre), a positive parameter has the log density
a·u − (a + b)·log(1 + (a / b)·eᵘ). That peaks at the centre, and falls by at most a nats for each
factor of e below it and b above, so the data can always overrule it.

A kernel's lengthscales for several columns have that density in their mean u, and in each one's
difference from it. Were they independent, d columns would hold their common scale d times as hard.
"""

from typing import Any, NamedTuple, Self

import jax
import numpy as np
import scipy.sparse
from scipy.special import expit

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
        families: Each row averages the lengthscales of one leaf.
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
    families: Vector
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
        families = _families(coordinates, box)
        parts = positive, slopes, floor, families, flat, box, unscaled.tocsr(), is_weak
        return cls(coordinates, centre, *parts)

    def values(self, points: Vector) -> Vector:
        """Rows of coordinates, in natural units."""
        raw = points @ self.unscaled.T
        raw = raw if self.box is None else self.box.folded(raw)
        return np.where(self.positive, np.exp(raw), raw)

    def _weak(self, values: Vector) -> tuple[float, Vector]:
        """The log density of the positive parameters' logarithms, and its gradient."""
        u, A = values - self.centre * self.coordinates.units, self.families
        common, is_member = A @ u, A > 0
        own, slope = self.positive * _shape(u - common @ is_member, *self.slopes)
        shared, pull = _shape(common, *_SLOPES["x"])
        wall = self.floor * np.exp(np.minimum(-u, 100))
        return (own - wall).sum() + shared.sum(), slope + wall + (pull - is_member @ slope) @ A

    def _of_values(self, raw: Vector) -> tuple[float, Vector]:
        """What bounds and positive parameters add to the log density, and its gradient."""

        def inside(values: Vector) -> tuple[float, Vector]:
            return self._weak(values) if self.is_weak else (self.positive @ values, self.positive)

        if self.box is None:
            return inside(raw)
        step = _STEP * np.asarray(self.coordinates.units, float)
        near = raw + np.outer([-1, 0, 1], step)
        values, jacobians = self.box.folded(near), self.box.log_slope(near)
        density, slope = inside(values[1])
        change = slope * (values[2] - values[0]) + jacobians[2] - jacobians[0]
        return density + jacobians[1].sum(), change / (2 * step)

    def added_to(self, loss: Loss) -> Loss:
        """The loss less the log density, but for a constant."""
        back, is_real = self.unscaled.T, ~self.positive & ~self.flat & self.is_weak

        def total(x: Any) -> Any:
            value, error, gradient = loss(x)
            density, slope = self._of_values(self.unscaled @ x)
            apart = is_real * (x - self.centre)
            spread = 3 * _REAL_SCALE**2 + apart**2
            density -= 2 * np.log(spread / (3 * _REAL_SCALE**2)).sum()
            slope = back @ slope - 4 * apart / spread
            return value - x.dtype.type(density), error, gradient - slope.astype(x.dtype)

        return total


def _shape(u: Vector, a: Vector, b: Vector) -> Vector:
    """A positive parameter's log density and its slope, stacked."""
    bend = u + np.log(a / b)
    return np.stack([a * u - (a + b) * np.logaddexp(0, bend), a - (a + b) * expit(bend)])


def _families(coordinates: Coordinates, box: Opened | None) -> Vector:
    """A row of weights for each leaf with several lengthscales, but for any that bounds hold."""
    sizes = [leaf.size for leaf in jax.tree.leaves(coordinates.template)]
    is_length = coordinates.each(lambda _, role: role.is_lengthscale) > 0
    is_length &= True if box is None else box.upper > box.lower
    rows = np.repeat(np.eye(len(sizes)), sizes, axis=1) * is_length
    rows = rows[rows.sum(axis=1) > 1]
    return rows / rows.sum(axis=1, keepdims=True)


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

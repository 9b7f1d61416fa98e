"""The default fit: L-BFGS from several starts."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxkern.core.arrays import is_traced, namespace, on_host, to_device, to_host
from jaxkern.core.errors import undefined_at
from jaxkern.core.parameters import cast, modules_in, replace, roles
from jaxkern.fitting.objective import Coordinates, Problem
from jaxkern.fitting.starts import PROBES, starting_points
from jaxkern.gp.latent import LatentGP
from jaxkern.gp.model import sized
from jaxkern.gp.suiting import chooses
from jaxkern.gp.verbs import evidence
from jaxkern.inference.base import TOO_LARGE, Evidence
from jaxkern.inference.sparse import Sparse
from jaxkern.kernels.base import Kernel
from jaxkern.observe.functionals import points_of, slots_of
from jaxkern.optimise import lbfgs
from jaxkern.optimise.implicit import Optimum, constant, differentiable
from jaxkern.runtime.loops import TRUE, watching
from jaxkern.runtime.pinning import pinned_to, unpinned
from jaxkern.runtime.programs import driver, for_loop, program


class _Stationary(Optimum):
    """The conditions on (x, loss) at a minimum."""

    problem: Problem
    coordinates: Coordinates

    def _loss(self, x: Array) -> Array:
        return self.problem.loss(self.coordinates.raw(x))[0]

    def conditions(self, point: tuple[Array, Array]) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self._loss)(point[0])
        return gradient, point[1] - value

    def solve(self, point: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        # A column at a time, so that memory is that of a few gradients.
        x, slope = point[0], jax.grad(self._loss)
        H = jax.lax.map(lambda v: jax.jvp(slope, (x,), (v,))[1], jnp.eye(len(x), dtype=x.dtype))
        # Along a direction that changes nothing, such as c·k's two variances, x stays put.
        dx = jnp.linalg.pinv(H, rtol=np.finfo(x.dtype).eps ** 0.7, hermitian=True) @ right[0]
        return dx, right[1] + slope(x) @ dx


@jax.custom_jvp
def _ending_at(value: Float[Array, ""], losses: Array, earlier: Array) -> Array:
    return losses


@_ending_at.defjvp
def _ending_at_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    change = jnp.broadcast_to(tangents[0], primals[1].shape)
    return _ending_at(*primals), undefined_at(primals[2], change)


def with_derivatives(path: lbfgs.Path, problem: Problem, coordinates: Coordinates) -> lbfgs.Path:
    """The path, whose end moves with the problem. The losses before its end have no derivative."""
    if not is_traced(path):
        return path
    optimum = _Stationary(problem, coordinates)
    x, value = differentiable(optimum, (path.x, path.value), path.converged)
    earlier = np.arange(len(path.losses)) < path.steps - 1
    return path._replace(x=x, value=value, losses=_ending_at(value, path.losses, earlier))


# A loss whose inner search begins where the last one ended. It gives the same values, sooner.


@program(mend=TOO_LARGE)
def _resumed_loss(problem: Problem, coordinates: Coordinates, x: Array, hint: Any) -> Any:
    def loss(x: Array) -> tuple[Array, Any]:
        value, *rest = problem.resumed(coordinates.raw(x), hint)
        return value, rest

    (value, (error, hint)), gradient = jax.value_and_grad(loss, has_aux=True)(x)
    return (value, error, gradient), hint


def resuming(problem: Problem, coordinates: Coordinates) -> lbfgs.Loss | None:
    """That loss, for a loop on the host and a model that takes hints."""
    if problem.objective is not None or not on_host(problem):
        return None
    if (blank := problem.model._first_hint(problem.data)) is None:
        return None
    run, last = for_loop(_resumed_loss, problem, coordinates), blank

    def loss(x: Array) -> tuple[Array, Array, Array]:
        nonlocal last
        found, hint = run(x, last)
        if not np.isfinite(found[0]) and last is not blank:
            found, hint = run(x, blank)
        last = hint if np.isfinite(found[0]) else blank
        return found

    return loss


# A costly loss, searched from the optimum of a cheap likeness, and with that one's curvature.


_MOST = 64  # coordinates, past which their curvature is not worth its evaluations
# A gain that is far less than a sketch, or `Vecchia`, is off by: in nats for each row, and in all.
_ENOUGH, _AT_MOST = 1e-5, 0.2
_FEW = 16  # lengthscales
_STEP = 0.01  # of differences: long, since a gradient may rest on an inner search


def _axes(sketch: lbfgs.Loss, x: Array) -> tuple[Any, Any]:
    """The Hessian's eigenvectors, and the square roots of its eigenvalues, or at least one."""
    if len(x) <= _MOST:
        h, slope = _STEP, sketch(x)[2]
        H = np.stack([sketch(x + h * unit)[2] - slope for unit in np.eye(len(x), dtype=x.dtype)])
        if np.isfinite(H).all():
            values, vectors = np.linalg.eigh((H + H.T) / (2 * h))
            return vectors, np.sqrt(np.maximum(abs(values), 1))
    return np.eye(len(x), dtype=x.dtype), np.ones_like(x)


def _refined(
    sketch: lbfgs.Loss, loss: lbfgs.Loss, x: Array, steps: int, limits: lbfgs.Limits, watch: Any
) -> lbfgs.Path:
    vectors, sizes = _axes(sketch, x)

    def whitened(z: Array) -> tuple[Array, Array, Array]:
        value, error, gradient = loss(x + vectors @ (z / sizes))
        return value, error, gradient @ vectors / sizes

    own = lbfgs.Limits(3 * sizes, limits.retreat @ vectors * sizes, limits.enough, TRUE)
    path = lbfgs.minimise(whitened, 0 * x[None], steps, own, watch)
    return path._replace(x=x + vectors @ (path.x / sizes))


def from_sketches(
    sketches: list[lbfgs.Loss],
    loss_near: Callable[[Array], lbfgs.Loss] | None,
    enough: Array,
    starts: Array,
    steps: int,
    limits: lbfgs.Limits,
    watch: Any,
    **further: Any,
) -> lbfgs.Path:
    """`lbfgs.minimise` on the host, with the starts compared on the first, roughest sketch alone.

    Sketches are searched until a gain is not `enough`. Without `loss_near`, the first is all.
    """
    roughly = limits._replace(enough=enough)
    path = lbfgs.minimise(sketches[0], starts, steps, roughly, watch, **further)
    if loss_near is None:
        return path
    losses = [*sketches, loss_near(path.x)]
    for sketch, loss in itertools.pairwise(losses):
        if math.isfinite(path.value) and path.x.size:
            own = limits if loss is losses[-1] else roughly
            path = _refined(sketch, loss, path.x, steps, own, watch)
    if math.isfinite(path.value) and path.x.size:
        return path
    return lbfgs.minimise(losses[-1], starts, steps, limits, watch, **further)


@program(mend=TOO_LARGE)
def loss_and_gradient(
    problem: Problem, coordinates: Coordinates, x: Array
) -> tuple[Array, Array, Array]:
    """The loss at these coordinates, its standard error and its gradient."""
    with_gradient = jax.value_and_grad(lambda x: problem.loss(coordinates.raw(x)), has_aux=True)
    (value, error), gradient = with_gradient(x)
    return value, error, gradient


def loss_of(problem: Problem, coordinates: Coordinates) -> lbfgs.Loss:
    """The loss for a loop."""
    return resuming(problem, coordinates) or for_loop(loss_and_gradient, problem, coordinates)


def _sized_loss(problem: Problem, coordinates: Coordinates, x: Array) -> lbfgs.Loss:
    """The loss, by a method with room for the values at x."""
    found = sized(to_host(problem).model_at(coordinates.raw(x)))
    if not jax.tree.leaves(found.inference):
        problem = replace(problem, model=replace(problem.model, inference=found.inference))
    return loss_of(problem, Coordinates.of(to_host(problem)))


def sketched(problem: Problem) -> tuple[Any, Any] | None:
    """A model's cheap likeness and its data, if it has one, for a loop on the host."""
    if problem.objective is not None or not on_host(problem):
        return None
    return pinned_to(problem.model, problem.traces)._sketched(problem.data)


def _sketches(problem: Problem) -> list[lbfgs.Loss]:
    """The losses of those likenesses, the roughest first."""
    if (found := sketched(problem)) is None:
        return []
    model, data = unpinned(found[0]), found[1]
    coordinates = Coordinates.of(to_host(replace(problem, model=model)))
    loss = loss_of(own := replace(problem, model=model, data=data), coordinates)
    weight = len(problem.data.y) / len(data.y)
    # Fewer rows still would be too far apart to show the lengthscales.
    rougher = _sketches(own) if weight == 1 else []
    return [*rougher, lambda x: tuple(weight * part for part in loss(x))]  # type: ignore[list-item,return-value]


def _is_rounding(loss: lbfgs.Loss, path: lbfgs.Path, n: int) -> Array:
    """Whether the path's end is a dip of rounding: a few bits away, the loss is clearly another."""
    xp, x = namespace(path.x), path.x
    near = x + np.finfo(x.dtype).eps * (1 + abs(x)) * np.array([[4], [-4], [12]], x.dtype)
    values, errors = (
        jax.lax.map(loss, near)[:2] if xp is jnp else np.array([loss(p)[:2] for p in near]).T
    )
    allowed = 0.03 * n**0.5 * path.unit + 1e-4 * abs(path.value) + errors
    return ~(abs(values - path.value) <= allowed).all()


def _evidence_at(problem: Problem, coordinates: Coordinates, x: Array) -> Evidence:
    model = eqx.combine(problem.natural(coordinates.raw(x)), problem.model)
    return evidence(pinned_to(to_device(model), problem.traces), problem.padded().data)


def _inside(problem: Problem, coordinates: Coordinates, x: Array, retreat: Array) -> Array:
    """x, or the nearest point at which `log_marginal_likelihood` itself is finite.

    A search that fails may end at the edge of the finite region, where the last bits decide, and
    that program's need not be this one's.
    """
    for step in [0, *np.logspace(-6, -1, 11, dtype=x.dtype)]:
        moved = x + step * retreat
        if math.isfinite(_evidence_at(problem, coordinates, moved).value):
            return moved
    return x


def _lowest_frequencies(problem: Problem, trained: Any) -> Any:
    """The trained leaves, with the lowest of any frequencies that fit the data alike."""
    if not any(module._has_second_guess for module in modules_in(trained)):
        return trained
    # An objective, a prior, bounds or a method's own points may tell the aliases apart.
    method = getattr(problem.model, "inference", None)
    if (
        problem.objective
        or problem.log_prior
        or problem.boxes
        or jax.tree.leaves(method)
        or slots_of(problem.data.X)
    ):
        return trained
    model = eqx.combine(trained, cast(problem.model, problem.dtype))
    kernel = jax.tree.map(
        lambda part: part._without_aliases(points_of(problem.data.X)),
        pinned_to(model.kernel, problem.traces),
        is_leaf=lambda node: isinstance(node, Kernel),
    )
    return problem.trained(replace(model, kernel=unpinned(kernel)))


def _limits(problem: Problem, coordinates: Coordinates, enough: Any) -> lbfgs.Limits:
    leaves = zip(jax.tree.leaves(coordinates.template), roles(coordinates.template), strict=True)
    # Among dozens of columns, the idle ones' lengthscales creep on for hundreds of steps. That
    # gains less than an approximate evidence is off by, and each of its steps is a search.
    many = max(0, sum(leaf.size for leaf, role in leaves if role.is_lengthscale) - _FEW)
    gain = max(enough * chooses(problem.model), 1e-3 * many * isinstance(problem.model, LatentGP))
    return lbfgs.Limits(
        coordinates.each(lambda _, role: 3 if role.positive else np.inf),
        # Shorter lengthscales take a Gram matrix away from being singular.
        coordinates.each(lambda _, role: -1 if role.is_lengthscale else 0),
        problem.dtype.type(min(gain, _AT_MOST) * (problem.objective is None)),
    )


@driver(mend=TOO_LARGE)
def from_starts(
    problem: Problem,
    key: PRNGKeyArray | None,
    *,
    resumes: bool,
    steps: int,
    progress: bool | None,
    roughly: bool = False,
    tilted: Callable[[lbfgs.Loss], lbfgs.Loss] = lambda loss: loss,
) -> lbfgs.Path:
    """The best path from any start. It ends at the trained leaves, in natural units.

    One that `resumes` an earlier search starts from the given values alone, and one that goes
    `roughly` ends on the sketch. On the host, each loss may be `tilted`, as by a prior.
    """
    # The loss reads the data where they are. Only the starts and the result are the host's.
    padded, problem = constant(problem).padded(), to_host(problem)
    held = constant(problem)
    coordinates = Coordinates.of(held)
    enough = problem.dtype.type(_ENOUGH * len(problem.data.y))
    limits = _limits(held, coordinates, enough)
    enough = np.maximum(enough, limits.enough)
    loss, sketches = tilted(loss_of(padded, coordinates)), list(map(tilted, _sketches(padded)))
    if resumes:
        starts, further = coordinates.vector(coordinates.template)[None], dict[str, Any]()
    else:
        starts, again = starting_points(held, coordinates, [*sketches, loss][0], key)
        further = {"probes": PROBES, "again": again}
    search = functools.partial(lbfgs.minimise, loss)
    if sketches:
        near = None if roughly else lambda x: tilted(_sized_loss(padded, coordinates, x))
        search = functools.partial(from_sketches, sketches, near, enough)
    with watching("fit", None, progress, starts) as watch:
        path = search(starts, steps, limits, watch, **further)
    # An optimum counts for little if a line through the data could not even be tried.
    path = path._replace(converged=path.converged & (starts == starts).all())
    if roughly:
        return path._replace(x=problem.natural(coordinates.raw(path.x)))
    if problem.dtype == np.float32:
        stopped = _is_rounding(loss, path, problem.data.y.size)
        if problem.objective is None and isinstance(held.model.inference, Sparse):
            stopped |= to_host(_evidence_at(held, coordinates, path.x)._is_biased())
        path = path._replace(converged=path.converged & ~stopped)
    path = with_derivatives(path, problem, coordinates)
    x = path.x
    if not is_traced(x) and problem.objective is None and not path.converged and path.steps:
        x = _inside(problem, coordinates, x, limits.retreat)
    return path._replace(x=_lowest_frequencies(problem, problem.natural(coordinates.raw(x))))

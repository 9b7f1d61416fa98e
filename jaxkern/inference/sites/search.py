"""The search for the sites of one latent function, by repeated regression under any method.

A pass factorises the regression once, with the sites' precisions λ. It holds the variances that
this gives, and finds the best mean by conjugate gradients, which the same factorisation
preconditions. Then λ moves towards the likelihood's curvature. Where f is wide, the mean and the
variance must move together, and with the mean found first what is left is well conditioned.

The mean is f = m + Ka, so K is never inverted. `Laplace` is the same search with no variance.
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxkern.covariance.matrices import diagonal
from jaxkern.inference.base import Inference, Smoother, uninformative_noise
from jaxkern.inference.sites.base import Latents, Seen
from jaxkern.inference.sites.bound import first_sites, slopes
from jaxkern.inference.trend import with_trend
from jaxkern.kernels.base import Kernel
from jaxkern.runtime import status
from jaxkern.runtime.loops import int32, select
from jaxkern.runtime.status import Report

_TRIALS = 30  # of the mean, in one pass
_PATIENCE = 4  # passes without a lower residual, after which only rounding may be left


class Sites(NamedTuple):
    """A pseudo-observation of f in each row, and the precision of its noise."""

    targets: Float[Array, " n"]
    precision: Float[Array, " n"]


class Marginals(NamedTuple):
    """Those of f in each row."""

    mean: Float[Array, " n"]
    variance: Float[Array, " n"]


class Regression(eqx.Module):
    """The rows of one latent function, with the method that regresses it on their sites."""

    method: Inference
    kernel: Kernel
    X: Array
    mean: Float[Array, " n"]
    seen: tuple[Any, Seen, Array]
    first: Sites  # of rough values of f
    prior: Float[Array, " n"]  # f's variance
    at_mode: bool = eqx.field(static=True)  # whether the likelihood is read at the mean alone
    signed: bool = eqx.field(static=True)  # whether the method takes negative precisions
    is_rough: bool = eqx.field(static=True)  # whether its smoother is only near its evidence's

    @classmethod
    def of(
        cls, latents: Latents, method: Inference, *, at_mode: bool, signed: bool = False
    ) -> Self:
        """The regression for these latents, of which there is one."""
        (kernel,), X, (centre, precision) = latents.kernels, latents.X, first_sites(latents)
        first, prior = (
            Sites(centre[:, 0], precision[:, 0]),
            jax.lax.stop_gradient(diagonal(kernel, X)),
        )
        served = method._for_sites(kernel, X, 1 / first.precision)
        rows = kernel, X, latents.mean[:, 0], latents.seen, first, prior
        return cls(with_trend(served, latents.H), *rows, at_mode, signed, served is not method)

    def arguments(self, sites: Sites) -> tuple[Kernel, Array, Array, Array]:
        """Those of the method's hooks."""
        return self.kernel, self.X, (sites.targets - self.mean)[:, None], 1 / sites.precision

    def smoother(self, precision: Array) -> Smoother:
        """The factorisation with these precisions."""
        return self.method._smoother(self.kernel, self.X, 1 / precision)

    def terms(self, f: Marginals) -> tuple[Array, Array, Array]:
        """E log p(y | f) in each row, its slope in the mean, and minus its curvature."""
        likelihood, y, weight = self.seen
        if not self.at_mode:
            values, slope, curvature = slopes(*self.seen, f.mean[:, None], f.variance[:, None])
            return values, slope[:, 0], curvature[:, 0]
        hooks = likelihood.log_density, likelihood._slope, likelihood._log_curvature
        values, slope, logs = (y.each(hook, jnp.where(weight > 0, f.mean, 0)) for hook in hooks)
        return jax.tree.map(
            lambda a: jnp.where(weight > 0, weight * a, 0), (values, slope, jnp.exp(logs))
        )

    def held(self, precision: Array, slope: Any = 0, variance: Any = 0) -> Array:
        """The nearest precision that a noise variance can hold, too near to change any result.

        A steep row with no curvature has a far target, whose square would cancel in the bound.
        """
        eps, sharpest = jnp.finfo(precision.dtype).eps, jnp.max(self.first.precision)
        least = 1 / uninformative_noise(self.prior + jnp.where(sharpest > 0, 1 / sharpest, 0))
        if not self.at_mode:
            least += jax.lax.stop_gradient(eps**0.5 * slope**2 / (1 + slope**2 * variance))
        return jnp.where(
            (jnp.abs(precision) if self.signed else precision) < least, least, precision
        )

    def offsets(self, f: Marginals) -> Array:
        """For `following`: f less the centre of its sites."""
        return f.mean - self.first.targets

    def step(self, natural: Float[Array, "2 n"]) -> tuple[Array, Marginals]:
        """For `following`: the change that takes the sites to their ideal, and what they give."""
        smoother, residual = (
            self.smoother(natural[1]),
            natural[0] / natural[1] + self.first.targets - self.mean,
        )
        f = Marginals(self.mean + smoother.solve(residual[:, None])[0][:, 0], smoother.variance())
        _, slope, curvature = self.terms(f)
        ideal = self.held(curvature, slope, f.variance)
        return jnp.stack([slope + ideal * self.offsets(f), ideal]) - natural, f

    def rounding(self, point: "Point") -> Float[Array, ""]:
        """The nats that rounding costs a row, through the determinant and through Ka."""
        eps, weight = jnp.finfo(point.a.dtype).eps, self.seen[2]
        of_f = eps**2 * (
            self.prior * jnp.sum(self.prior * point.a**2) + (self.mean + point.shift) ** 2
        )
        return jnp.sum(jnp.abs(point.precision) * (eps * self.prior + of_f)) / jnp.sum(weight)

    def cavities(self, sites: Sites, f: Marginals) -> Marginals:
        """Each row's marginal without its own site (Vehtari et al., 2016)."""
        # Of two equal forms, each cancels where the other does not.
        error, total = self.method._leave_one_out(*self.arguments(sites))
        is_weak = sites.precision * f.variance < 0.5
        variance = f.variance / (1 - jnp.where(is_weak, sites.precision * f.variance, 0))
        weak = Marginals(f.mean - variance * sites.precision * (sites.targets - f.mean), variance)
        strong = Marginals(sites.targets - error[:, 0], jnp.maximum(total - 1 / sites.precision, 0))
        return jax.tree.map(lambda a, b: jnp.where(is_weak, a, b), weak, strong)


class _Mean(NamedTuple):
    """f = m + shift, with shift = Ka, and Σ E log p − ½ a·shift there."""

    shift: Float[Array, " n"]
    a: Float[Array, " n"]
    value: Float[Array, ""]
    roundoff: Float[Array, ""]
    slope: Float[Array, " n"]
    curvature: Float[Array, " n"]


class _Line(NamedTuple):
    """A direction for the shift and for a, from a point where the gradient in f is `pull`."""

    shift: Float[Array, " n"]
    a: Float[Array, " n"]
    length: Float[Array, ""]
    pull: Float[Array, " n"]
    gain: Float[Array, ""]  # pull · the preconditioned step
    size: Float[Array, ""]  # of that step, in widths of f


class Point(NamedTuple):
    """The end of a pass: its precisions and what they give, at the best mean."""

    precision: Float[Array, " n"]
    variance: Float[Array, " n"]
    shift: Float[Array, " n"]
    a: Float[Array, " n"]
    curvature: Float[Array, " n"]
    value: Float[Array, ""]
    roundoff: Float[Array, ""]
    residual: Float[Array, ""]


def _turned(line: _Line, here: _Mean, smoother: Smoother, precision: Array, width: Array) -> _Line:
    """The next of Polak and Ribière's directions, with the length of Newton's step along it."""
    pull = here.slope - here.a
    shift, a = (column[:, 0] for column in smoother.solve((pull / precision)[:, None]))
    gain, size = pull @ shift, jnp.max(jnp.abs(shift) / width)
    share = jnp.maximum((gain - line.pull @ shift) / line.gain, 0)
    share = jnp.where(gain + share * (pull @ line.shift) > gain / 2, share, 0)
    shift, a = shift + share * line.shift, a + share * line.a
    bend, modelled = (W @ shift**2 + a @ shift for W in (here.curvature, precision))
    length = pull @ shift / jnp.maximum(bend, modelled / 50)
    return _Line(shift, a, jnp.where(length > 0, jnp.minimum(length, 100), 1), pull, gain, size)


def _pass(problem: Regression, sites: Sites, last: Point, is_first: Array, tol: float) -> Point:
    """The point for the sites' precisions. Its mean starts from the last, or from their targets."""
    precision, eps = sites.precision, jnp.finfo(sites.precision.dtype).eps
    smoother, zeros = problem.smoother(precision), jnp.zeros_like(precision)
    variance = zeros if problem.at_mode else jnp.maximum(smoother.variance(), 0)
    width = jnp.sqrt(
        jnp.minimum(jnp.max(problem.prior + 1 / problem.first.precision), 1)
        if problem.at_mode
        else variance
    )
    width = jnp.where(width > 0, width, jnp.inf)

    def at(shift: Array, a: Array) -> _Mean:
        values, slope, curvature = problem.terms(Marginals(problem.mean + shift, variance))
        size = jnp.sum(jnp.abs(values) + jnp.abs(a) * (jnp.abs(shift) + jnp.abs(problem.mean)))
        return _Mean(shift, a, jnp.sum(values - a * shift / 2), 30 * eps * size, slope, curvature)

    def trial(state: tuple) -> tuple:
        here, line, enough, count = state
        new = at(here.shift + line.length * line.shift, here.a + line.length * line.a)
        # The very first step is the regression on the sites, whatever the likelihood says here.
        pull, lowest = (
            precision * (sites.targets - problem.mean),
            jnp.full_like(new.value, -jnp.inf),
        )
        new = select(
            is_first & (count == 0), _Mean(zeros, zeros, lowest, 0 * eps, pull, precision), new
        )
        accepted = (count == 0) | (new.value >= here.value - here.roundoff) & (new.value > -jnp.inf)
        line = jax.lax.cond(
            accepted,
            lambda: _turned(line, new, smoother, precision, width),
            lambda: line._replace(length=line.length / 4),
        )
        is_start = (count == 0) | (here.value == -jnp.inf)
        enough = jnp.where(is_start, jnp.maximum(0.03 * jnp.minimum(line.size, 1), tol / 4), enough)
        return select(accepted, new, here), line, enough, count + 1

    def going(state: tuple) -> Array:
        here, line, enough, count = state
        return ((line.size > enough) | (here.value == -jnp.inf)) & (count < _TRIALS)

    zero = jnp.zeros((), zeros.dtype)
    start = _Mean(last.shift, last.a, zero - jnp.inf, zero, zeros, zeros)
    still = _Line(zeros, zeros, zero, zeros, zero + 1, zero)
    here, line, *_ = jax.lax.while_loop(going, trial, (start, still, zero, int32(0)))
    point = Point(
        precision,
        variance,
        here.shift,
        here.a,
        here.curvature,
        here.value,
        here.roundoff,
        line.size,
    )
    if problem.at_mode:
        # Newton's method: a pass that moves nothing began with the right precisions.
        step = jnp.where(line.size <= tol, jnp.minimum(line.length, 1), 0)
        moved = jnp.where(is_first, 1, jnp.max(jnp.abs(here.shift - last.shift) / width))
        shift, a = here.shift + step * line.shift, here.a + step * line.a
        return point._replace(shift=shift, a=a, residual=jnp.maximum(line.size, moved))
    log_det, mismatch = (
        smoother.log_det(),
        problem.held(here.curvature, here.a, variance) - precision,
    )
    return point._replace(
        value=here.value + (precision @ variance - log_det) / 2,
        roundoff=here.roundoff + 30 * eps * (jnp.abs(log_det) + jnp.abs(precision) @ problem.prior),
        residual=jnp.maximum(line.size, jnp.max(jnp.abs(mismatch) * variance)),
    )


def _next_share(share: Array, last: Point, new: Point, accepted: Array) -> Array:
    """How far λ goes towards the curvature: Barzilai and Borwein's step, in the Fisher metric."""
    moved, dual = new.precision - last.precision, last.variance - new.variance
    bend = (moved + last.curvature - new.curvature) @ dual
    secant = jnp.where(bend > 0, jnp.maximum(moved @ dual / bend, share / 5), 1)
    return jnp.where(accepted, jnp.fmin(secant, jnp.minimum(3 * share, 1)), share / 4)


class _State(NamedTuple):
    best: Point
    precision: Array  # to try next
    share: Array
    lowest: Array  # residual
    idle: Array
    steps: Array
    status: Array


def search(problem: Regression, start: Sites, tol: float, max_steps: int) -> tuple[Point, Report]:
    """The point at which a pass moves nothing by more than `tol`, or by more than rounding."""
    problem, start = jax.lax.stop_gradient((problem, start))
    eps = jnp.finfo(start.precision.dtype).eps

    def step(state: _State) -> _State:
        last, steps, is_first = state.best, state.steps + 1, state.steps == 0
        new = _pass(problem, Sites(start.targets, state.precision), last, is_first, tol)
        rose = new.value >= last.value - last.roundoff - new.roundoff
        accepted = is_first | problem.at_mode | rose & jnp.isfinite(new.value + new.residual)
        best = select(accepted, new, last)
        share = state.share
        if not problem.at_mode:
            share = jnp.where(is_first, share, _next_share(share, last, new, accepted))
        idle = (state.idle + 1) * (best.residual >= 0.9 * state.lowest)
        floor = jnp.minimum(
            1000 * eps * (10 + jnp.max(jnp.abs(best.precision) * problem.prior)), 0.1
        )
        outcome = status.first(
            (~jnp.isfinite(best.value + best.residual), status.NON_FINITE),
            (
                (best.residual <= tol) | (idle >= _PATIENCE) & (best.residual <= floor),
                status.CONVERGED,
            ),
            (steps >= max_steps, status.OUT_OF_STEPS),
            otherwise=status.RUNNING,
        )
        precision = (1 - share) * best.precision + share * problem.held(
            best.curvature, best.a, best.variance
        )
        lowest = jnp.where(idle == 0, best.residual, state.lowest)
        return _State(
            best,
            problem.held(precision, best.a, best.variance),
            share,
            lowest,
            idle,
            steps,
            outcome,
        )

    zeros, one = jnp.zeros_like(start.precision), jnp.ones((), start.precision.dtype)
    blank, counts = (
        Point(zeros, zeros, zeros, zeros, zeros, one, one, one),
        map(int32, (0, 0, status.RUNNING)),
    )
    first = _State(blank, problem.held(start.precision), one, jnp.inf * one, *counts)
    end = jax.lax.while_loop(lambda state: state.status == status.RUNNING, step, first)
    return end.best, Report(end.best.residual, end.steps, end.status)

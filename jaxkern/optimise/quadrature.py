"""A few weighted points that stand for a density, given its mode and its gradient.

Importance sampling on quasi-random points adapts a mixture of Student's t distributions to it.
Where that would take too many draws, as in a dozen skewed dimensions, Hamiltonian chains go on from
its draws. Kernel herding then thins what either has found. All of it is NumPy with fixed seeds.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special
from scipy.spatial.distance import cdist
from scipy.stats import qmc

Array = np.ndarray
Energy = Callable[[Array], tuple[float, Array]]
"""Minus a log density, which is infinite where that cannot be computed, and its gradient."""

_DEGREES = 6  # of freedom, of each proposal
_STEP = 0.01  # of the differences that give a curvature
_WIDEST = 3.0  # the largest standard deviation that a curvature is believed for
_MOST_MODES = 4
_BATCHES = 16  # of importance draws, which cost about as much as the chains do
_CHAINS = 8


class Sample(NamedTuple):
    """Points in rows, with weights that add up to one."""

    points: Array
    weights: Array

    @property
    def size(self) -> float:
        """How many independent draws it is worth."""
        return 1 / (self.weights @ self.weights)


class Proposal(NamedTuple):
    """A Student's t distribution, whose scale matrix is root·rootᵀ."""

    centre: Array
    root: Array

    def distances(self, points: Array) -> Array:
        """The square of each point's from the centre, in scales."""
        return (np.linalg.solve(self.root, (points - self.centre).T) ** 2).sum(axis=0)

    def log_density(self, points: Array) -> Array:
        """But for a constant that depends on the dimension alone."""
        power = (_DEGREES + len(self.centre)) / 2
        return -power * np.log1p(self.distances(points) / _DEGREES) - self.log_volume

    @property
    def log_volume(self) -> float:
        """log det root."""
        return np.linalg.slogdet(self.root)[1]

    def at(self, uniform: Array) -> Array:
        """Its points for those of a unit cube that has one more dimension."""
        radius = np.sqrt(_DEGREES / scipy.special.chdtri(_DEGREES, uniform[:, -1:]))
        return self.centre + radius * scipy.special.ndtri(uniform[:, :-1]) @ self.root.T

    def refitted(self, sample: Sample) -> "Proposal":
        """With a sample's moments, as far as its size can tell them from these."""
        k, centre = len(self.centre), sample.weights @ sample.points
        z = np.linalg.solve(self.root, (sample.points - centre).T)
        share = sample.size / (sample.size + k)
        covariance = share * (z * sample.weights) @ z.T + (1 - share) * np.eye(k)
        return Proposal(centre, self.root @ np.linalg.cholesky(covariance))


def _laplace(energy: Energy, x: Array) -> tuple[float, Proposal]:
    """The energy at a mode, and the proposal with its curvature."""
    value, slope = energy(x)
    H = np.stack([energy(x + _STEP * unit)[1] - slope for unit in np.eye(len(x))]) / _STEP
    H = np.where(np.isfinite(H + H.T), (H + H.T) / 2, np.eye(len(x)))
    values, vectors = np.linalg.eigh(H)
    half = vectors / np.sqrt(np.maximum(abs(values), _WIDEST**-2))
    # A triangular root gives the same draws whatever the units of each coordinate.
    R = np.linalg.qr(half.T, mode="r")
    return value, Proposal(x, R.T * np.sign(R.diagonal()))


def _modes(energy: Energy, best: Array, others: Sequence[Array]) -> tuple[list[Proposal], Array]:
    """A proposal at each distinct mode, and the share of the mass that each seems to have."""
    found = [_laplace(energy, best)]
    for x in others:
        if len(found) < _MOST_MODES and all(mode.distances(x[None]) > 4 for _, mode in found):
            found.append(_laplace(energy, x))
    masses = scipy.special.softmax([mode.log_volume - value for value, mode in found])
    return [mode for _, mode in found], masses


def _tempered(logs: Array, size: float) -> Array:
    """The weights, flattened until they are worth so many draws, or as far as they can be."""
    for power in 0.7 ** np.arange(40):
        weights = scipy.special.softmax(power * logs)
        if weights @ weights * size <= 1:
            break
    return weights


def _weighed(
    energy: Energy, modes: list[Proposal], masses: Array, broad: Proposal, size: int
) -> tuple[Sample, Proposal]:
    """Adaptive multiple importance sampling, and the last proposal for the chief mode.

    Every draw is weighed against the mixture of all the proposals so far. It stops when the sample
    is worth `size`, or plainly never will be.
    """
    k, batch = len(broad.centre), max(16, 8 * size // 7)
    cube = iter(qmc.Sobol(k + 1, rng=0).random_base2(int(np.log2(2 * _BATCHES * batch)) + 1))
    used: list[tuple[int, Proposal]] = []
    points, energies = np.empty((0, k)), np.empty(0)
    for done in range(1, _BATCHES + 1):
        shares = np.r_[np.sqrt(masses) / np.sqrt(masses).sum() * 15 / 16, 1 / 16]
        for count, proposal in zip(
            np.rint(batch * shares).astype(int), [*modes, broad], strict=True
        ):
            if count:
                new = proposal.at(np.stack([next(cube) for _ in range(count)]))
                points, energies = (
                    np.vstack([points, new]),
                    np.r_[energies, [energy(x)[0] for x in new]],
                )
                used.append((count, proposal))
        each = [np.log(count) + proposal.log_density(points) for count, proposal in used]
        logs = -energies - np.logaddexp.reduce(each)
        if not np.isfinite(logs).any():
            return Sample(modes[0].centre[None], np.ones(1)), modes[0]
        sample = Sample(points, scipy.special.softmax(logs))
        if sample.size >= size or done > 3 and sample.size * (_BATCHES / done) ** 1.5 < size:
            break
        weights = _tempered(logs, 2 * k + 4)
        nearest = np.argmax([mode.log_density(points) for mode in modes], axis=0)
        masses = np.bincount(nearest, weights, len(modes))
        modes = [
            mode.refitted(Sample(points, weights * (nearest == j) / masses[j]))
            if masses[j] > 1e-3
            else mode
            for j, mode in enumerate(modes)
        ]
    return sample, modes[np.argmax(masses)]


class _State(NamedTuple):
    """That of a Markov chain."""

    x: Array
    value: float
    slope: Array


def _leap(
    energy: Energy, state: _State, root: Array, step: float, rng: np.random.Generator
) -> tuple[_State, float]:
    """One move of Hamiltonian Monte Carlo, for about a quarter of an orbit, and its chance."""
    step *= rng.uniform(0.6, 1.4)
    momentum, found = rng.normal(size=len(root)), state
    total = state.value + momentum @ momentum / 2
    for _ in range(min(int(1.5 / step) + 1, 16)):
        momentum = momentum - step / 2 * found.slope @ root
        x = found.x + step * root @ momentum
        found = _State(x, *energy(x))
        momentum = momentum - step / 2 * found.slope @ root
        if not (error := found.value + momentum @ momentum / 2 - total) < 100:
            return state, 0
    chance = np.exp(min(-error, 0))
    return found if rng.uniform() < chance else state, chance


def _have_mixed(paths: Array, values: Array, share: float) -> bool:
    """Whether each chain's halves agree in this share of coordinates, and the chains in energy.

    Chains may lie in modes that mirror each other, so their places are not compared. For a random
    walk, which an improper density gives, the first ratio is about 4.
    """
    first, second = np.split(paths, 2)
    drift = ((first.mean(axis=0) - second.mean(axis=0)) ** 2).mean(axis=0)
    spread = (first.var(axis=0) + second.var(axis=0)).mean(axis=0) / 2
    apart = values.mean(axis=0).var() / values.var(axis=0).mean()
    return bool((drift < 1.5 * spread).mean() >= share and apart < 1)


def _wandered(
    energy: Energy, start: Sample, proposal: Proposal, size: int, is_proper: bool
) -> Sample | None:
    """Draws by chains that begin in a rough sample, or None if they do not mix."""
    rng, step = np.random.default_rng(0), 0.8 * len(proposal.centre) ** -0.25
    chosen = np.searchsorted(np.cumsum(start.weights), (np.arange(_CHAINS) + 0.5) / _CHAINS)
    states = [_State(x, *energy(x)) for x in start.points[chosen]]

    def run(count: int, *, tunes: bool) -> list[list[_State]]:
        nonlocal states, step
        seen = []
        for _ in range(count):
            moves = [_leap(energy, state, proposal.root, step, rng) for state in states]
            seen.append(states := [state for state, _ in moves])
            step *= np.exp(tunes * (np.mean([chance for _, chance in moves]) - 0.8))
        return seen

    def places(seen: list[list[_State]]) -> Array:
        return np.array([[state.x for state in states] for states in seen])

    def pooled(paths: Array) -> Sample:
        count = len(paths) * _CHAINS
        return Sample(paths.reshape(count, -1), np.full(count, 1 / count))

    length = 2 * int(np.clip(size // 5, 6, 12))
    proposal = proposal.refitted(pooled(places(run(length // 3, tunes=True))))
    run(length // 6, tunes=True)
    # In the longest run, a coordinate that drifts on a proper density is visiting its tail.
    for share in (1, 1, 0.75 if is_proper else 1):
        seen = run(length, tunes=False)
        values = np.array([[state.value for state in states] for states in seen])
        if _have_mixed(paths := places(seen), values, share):
            return pooled(paths)
        proposal, length = proposal.refitted(pooled(paths)), 2 * length
        run(6, tunes=True)
    return None


def draws(
    energy: Energy,
    best: Array,
    others: Sequence[Array],
    centre: Array,
    width: Array,
    size: int,
    is_proper: bool = False,
) -> Sample | None:
    """A sample that is worth about `size` independent draws, or None if none can be trusted.

    Args:
        energy: Minus the log density.
        best: Its highest mode.
        others: Points that may be further modes, with the likeliest first.
        centre: That of the region in which some draws look for what the modes have missed.
        width: Its scale in each coordinate, or zero for that of the highest mode.
        size: The worth that is needed.
        is_proper: Whether the density is known to have a finite mass.
    """
    modes, masses = _modes(energy, best, others)
    width = np.where(width > 0, width, np.linalg.norm(modes[0].root, axis=1))
    sample, proposal = _weighed(energy, modes, masses, Proposal(centre, np.diag(width)), size)
    return sample if sample.size >= size else _wandered(energy, sample, proposal, size, is_proper)


def thinned(sample: Sample, first: Array, count: int, read: Array) -> Sample:
    """So many points, from `first` on, that give smooth functions of the `read` columns their mean.

    They are chosen in turn to match the sample's mean embedding under a Gaussian kernel, and then
    weighted to match it best.
    """
    points, weights = np.vstack([first, sample.points]), np.r_[0, sample.weights]
    z = points[:, read] - weights @ points[:, read]
    variances, axes = np.linalg.eigh((z.T * weights) @ z)
    z = z @ axes / np.sqrt(np.maximum(variances, 1e-12 * variances.max(initial=1e-200)))
    K = np.exp(-cdist(z, z, "sqeuclidean") / (2 * z.shape[1] + 2))
    embedding, chosen, total = K @ weights, [0], K[0].copy()
    is_fit = weights > 0.02 * weights @ weights
    for i in range(2, count + 1):
        chosen.append(j := int(np.argmax(np.where(is_fit, embedding - total / i, -np.inf))))
        total += K[j]
    # The ridge draws the weights towards equal ones, and the constant holds their sum.
    ridge = 0.01
    L = np.linalg.cholesky(K[np.ix_(chosen, chosen)] + 100 + ridge * np.eye(count))
    target = np.linalg.solve(L, embedding[chosen] + 100 + ridge / count)
    found = scipy.optimize.nnls(L.T, target, maxiter=100 * count)[0]
    return Sample(points[chosen], found / found.sum())

"""Constrained problems at scale, beside Ipopt, Clarabel and NumPy.

Every timing starts from the kernel and the points, and so includes building the matrices. The
program `ipopt` must be on the PATH. The models are those of tests/rkhs/models.py.
"""

import argparse

import numpy as np
from scipy import linalg, sparse

from benchmarks.constrained import library
from benchmarks.harness import isolated, measure, report

TIMES, GRID = np.linspace(0, 60, 81), np.linspace(0, 40, 41)
QUANTILES, PENALTY, LENGTHSCALE = np.array([0.1, 0.25, 0.5, 0.75, 0.9]), 0.1, 0.3
SPACETIME = np.random.default_rng(1).uniform([0, -1], [1, 1], (2000, 2))


def matern52(D, lengthscale):
    a = 5**0.5 * abs(D) / lengthscale
    return (1 + a + a**2 / 3) * np.exp(-a)


def root(K):
    """Whitened coordinates, without the directions that are lost in rounding."""
    values, vectors = np.linalg.eigh(K)
    return (vectors * np.sqrt(abs(values)))[:, values > 1e-15 * values[-1]]


def countries_ours(n):
    jk = library()[1]
    from tests.rkhs import models

    z, k0, _ = models.countries(n)
    unknowns, found = models.world_unknowns(n, TIMES), []

    def run():
        found.append(jk.min_norm(unknowns, models.world, args=(z, k0), solver=jk.Iterative()))
        return float(found[0].value["mu"](0.0)) ** -0.5

    result = measure(run, 0) | {"steps": int(found[0].steps)}
    if n <= 50:
        k = models.capital(found[0].value, k0, GRID)
        result["error in k"] = abs(k / models.world_reference(n)(GRID) - 1).max()
    return result


def countries_ipopt(n):
    """With variables for the paths' values, so that the nonlinear rows are sparse."""
    import pyomo.environ as pyo

    from tests.rkhs.models import ALPHA, CHI, DELTA, ETA, RHO, countries

    def primitive(D):
        a = 5**0.5 * abs(D) / 20
        return np.sign(D) * 20 / 5**0.5 * (8 - (8 + 5 * a + a**2) * np.exp(-a)) / 3

    def run():
        (z, k0, _), D, T, N = countries(n), TIMES[:, None] - TIMES, range(len(TIMES)), range(n)
        L = np.linalg.cholesky(matern52(D, 20.0))
        P = np.linalg.solve(L, (primitive(D) - primitive(-TIMES)).T).T
        m = pyo.ConcreteModel()
        m.x, m.rows = pyo.Var(range(2 * n + 1), T, initialize=0.0), pyo.ConstraintList()
        m.k, m.value = (
            pyo.Var(N, T, initialize=lambda _, j, t: k0[j]),
            pyo.Var(N, T, initialize=1 / ETA),
        )
        m.mu, m.level = pyo.Var(T, initialize=1.0), pyo.Var(initialize=1.0)

        def dot(row, j):
            return pyo.quicksum(entry * m.x[j, s] for s, entry in enumerate(row.tolist()) if entry)

        for t in T:
            mu, left = m.mu[t], 0
            m.rows.add(mu == m.level + dot(L[t], 2 * n))
            for j in N:
                k, value = m.k[j, t], m.value[j, t]
                i = (CHI * ETA * value / mu) ** (1 / (1 - ETA))
                m.rows.add(k == k0[j] + dot(P[t], j))
                if t:
                    m.rows.add(value == m.value[j, 0] + dot(P[t], n + j))
                m.rows.add(dot(L[t], j) == k * (CHI * i**ETA - DELTA))
                decay, dividend = (
                    RHO + DELTA - (1 - ETA) * CHI * i**ETA,
                    ALPHA * z[j] * k ** (ALPHA - 1),
                )
                m.rows.add(dot(L[t], n + j) == decay * value - mu * dividend)
                left += z[j] * k**ALPHA - k * i
            m.rows.add(mu**-0.5 == left / n)
        m.norm = pyo.Objective(expr=pyo.quicksum(x**2 for x in m.x.values()))
        pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(m))
        return pyo.value(m.mu[0]) ** -0.5

    return measure(run, 0)


def rows(n):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(size=n))
    return x, np.tanh(10 * x - 5) + (0.1 + 0.3 * x) * rng.normal(size=n)


def clarabel_solution(P, q, A, b):
    """min ½vᵀPv + qᵀv subject to Av ≥ b."""
    import clarabel

    settings = clarabel.DefaultSettings()
    settings.verbose, cones = False, [clarabel.NonnegativeConeT(len(b))]
    P, A = sparse.triu(P, format="csc"), sparse.csc_matrix(-A)
    result = clarabel.DefaultSolver(P, q, A, -b, cones, settings).solve()
    assert str(result.status) in ("Solved", "AlmostSolved"), result.status
    return np.array(result.x)


def monotone_ours():
    (jax, jk), (x, y) = library(), rows(500)
    f = jk.KernelFunction(jk.Matern52(LENGTHSCALE), x, mean=jk.ConstantMean())

    def squares(f, y):
        return jax.numpy.sum((jk.evaluate(f, x) - y) ** 2)

    def rising(f, y):
        return jax.numpy.diff(jk.evaluate(f, x))

    def run():
        found = jk.min_loss(f, squares, PENALTY, inequalities=rising, args=y)
        return np.asarray(jk.evaluate(found.value, x))

    return measure(run)


def monotone_clarabel():
    x, y = rows(500)

    def run():
        H = np.c_[root(matern52(x[:, None] - x, LENGTHSCALE)), np.ones(500)]
        P = 2 * H.T @ H + PENALTY * np.diag(np.arange(H.shape[1]) < H.shape[1] - 1)
        return H @ clarabel_solution(P, -2 * y @ H, np.diff(H, axis=0), np.zeros(499))

    return measure(run, 3)


def quantiles_ours():
    jk, (x, y) = library()[1], rows(300)

    def run():
        found = jk.quantile_regression(jk.Matern52(LENGTHSCALE), x, y, QUANTILES, PENALTY)
        return np.asarray(jk.evaluate(found.value, x))

    return measure(run)


def quantiles_clarabel():
    (x, y), n, q = rows(300), 300, len(QUANTILES)

    def run():
        one = np.c_[root(matern52(x[:, None] - x, LENGTHSCALE)), np.ones(n)]
        H, I, r = sparse.block_diag([one] * q, "csr"), sparse.eye(n * q), one.shape[1]
        # The pinball loss is τ(y − f) + s, with s ≥ 0 and s ≥ f − y.
        A = sparse.bmat([[None, I], [-H, I], [H[n:] - H[:-n], None]])
        b = np.r_[np.zeros(n * q), -np.tile(y, q), np.zeros(n * q - n)]
        P = sparse.diags(np.r_[np.tile(PENALTY * (np.arange(r) < r - 1), q), np.zeros(n * q)])
        v = clarabel_solution(P, np.r_[-np.repeat(QUANTILES, n) @ H, np.ones(n * q)], A, b)
        return (H @ v[: r * q]).reshape(q, n).T

    return measure(run, 1)


def pde_ours():
    jk = library()[1]
    from tests.rkhs import models

    (u, equations, g), X = models.elliptic_problem(30), np.vstack(models.square(48))
    result = measure(lambda: library()[0].block_until_ready(jk.min_norm(u, equations, args=g)), 3)
    error = abs(jk.evaluate(result.pop("value").value, X) - models.membrane(X)[0]).max()
    return result | {"error": float(error)}


def pde_numpy():
    """Gauss–Newton in the inner values, with the nugget of Chen et al. (2021)."""
    from tests.rkhs import models

    inner, edge = models.square(30)
    points, g, n, s = np.vstack([inner, edge]), models.membrane(inner)[1], len(inner), 0.2**-2

    def blocks(A):
        r = s * ((A[:, :1] - points[:, 0]) ** 2 + (A[:, 1:] - points[:, 1]) ** 2)
        K = np.exp(-r / 2)
        return K, s * (r - 2) * K, s**2 * (r * r - 8 * r + 8) * K

    def run():
        K, once, twice = blocks(points)
        Theta = np.block([[K, once[:, :n]], [once[:n], twice[:n, :n]]])
        L = linalg.cholesky(Theta + 1e-13 * np.diag(np.diag(Theta)), lower=True)
        W, u = linalg.lapack.dtrtri(L, lower=1)[0], np.zeros(n)
        for _ in range(20):
            J, r = W[:, :n] + W[:, -n:] * (3 * u**2), W[:, :n] @ u + W[:, -n:] @ (u**3 - g)
            step = linalg.lstsq(J, -r, lapack_driver="gelsy")[0]
            u += step
            if abs(step).max() < 1e-6:
                break
        return W.T @ (W[:, :n] @ u + W[:, -n:] @ (u**3 - g))

    result, X = measure(run, 3), np.vstack(models.square(48))
    K, once, _ = blocks(X)
    found = np.c_[K, once[:, :n]] @ result.pop("value")
    return result | {"error": abs(found - models.membrane(X)[0]).max()}


def centres():
    """The largest errors in u for −u″ = π² sin πx on 15 points, with each choice of centres."""
    jk, x, Q = library()[1], np.linspace(0, 1, 15), np.linspace(0, 1, 201)
    bends = jk.observe.derivatives(x[1:-1], order=2)

    def equations(u, _):
        return jk.evaluate(u, bends) + np.pi**2 * np.sin(np.pi * x[1:-1]), u(0.0), u(1.0)

    for kernel in jk.Matern52(0.3), jk.Matern52(1.0), jk.RBF(0.1), jk.RBF(0.3), jk.RBF(1.0):
        choices = (jk.KernelFunction(kernel, rows) for rows in (x, jk.observe.stack(x, bends)))
        found = (jk.evaluate(jk.min_norm(u, equations).value, Q) for u in choices)
        print(kernel, *(f"{abs(u - np.sin(np.pi * Q)).max():.0e}" for u in found))


def burgers_ours():
    jax, jk = library()
    from tests.rkhs import models

    u, equations, known = models.burgers_problem(1000)
    result = measure(lambda: jax.block_until_ready(jk.min_norm(u, equations, args=known)), 1)
    found = result.pop("value")
    errors = jk.evaluate(found.value, SPACETIME) - models.cole_hopf(SPACETIME)
    return result | {"error": float(np.mean(errors**2) ** 0.5), "steps": int(found.steps)}


def burgers_numpy():
    """Gauss–Newton on the Gram matrix of the linearised equations, with a nugget of 1e-8."""
    from tests.rkhs import models

    (inner, edge, known), scales, n = models.burgers_points(1000), (1 / 3, 1 / 20), 1000
    centers = np.vstack([inner, edge])

    def derivatives(A):
        """The kernel's derivatives in A, of order i in t and j in x."""
        T, S = ((A[:, None, i] - centers[:, i]) / scales[i] for i in (0, 1))
        K = np.exp(-(T**2 + S**2) / 2)
        in_t = [K, -T * K / scales[0], (T**2 - 1) * K / scales[0] ** 2]
        in_x = [
            np.polynomial.hermite_e.hermeval(-S, np.eye(5)[j]) / scales[1] ** j for j in range(5)
        ]
        return lambda i, j: in_t[i] * in_x[j]

    def with_rows(D, i, j, u, ux):
        """The covariance of a derivative with each linearised equation."""
        others = -D(i + 1, j) - u * D(i, j + 1) - models.VISCOSITY * D(i, j + 2)
        return ux * D(i, j) + (np.arange(len(centers)) < n) * others

    def run():
        D, u, ux = derivatives(centers), np.zeros(len(centers)), np.zeros(len(centers))
        for _ in range(20):
            u[n:], ux[n:] = 0, 1
            R, Rt, Rx, Rxx = (with_rows(D, *ij, u, ux) for ij in [(0, 0), (1, 0), (0, 1), (0, 2)])
            G = ux[:, None] * R
            G[:n] += (Rt + u[:, None] * Rx - models.VISCOSITY * Rxx)[:n]
            factor = linalg.cho_factor(G + 1e-8 * np.diag(np.diag(G)))
            weights, last = linalg.cho_solve(factor, np.r_[(u * ux)[:n], known]), (u, ux)
            u, ux = R @ weights, Rx @ weights
            if abs(u - last[0])[:n].max() < 1e-4:
                return weights, last

    result = measure(run, 1)
    weights, last = result.pop("value")
    errors = with_rows(derivatives(SPACETIME), 0, 0, *last) @ weights - models.cole_hopf(SPACETIME)
    return result | {"error": np.mean(errors**2) ** 0.5}


def main():
    workloads = ["countries", "monotone", "quantiles", "pde", "centres", "burgers"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=workloads, help=" ".join(workloads))
    parser.add_argument("--minutes", type=float, default=20, help="after which Ipopt is stopped")
    options = parser.parse_args()
    for work in options.workloads:
        if work == "countries":
            results = {"jaxkern": isolated(countries_ours, 50)}
            results["Pyomo + Ipopt"] = isolated(countries_ipopt, 50, limit=60 * options.minutes)
            report("Growth in 50 countries, with compilation", results, rtol=1e-4)
            more = {"50": results["jaxkern"], "200": isolated(countries_ours, 200)}
            report("The same in more countries", more)
        elif work == "monotone":
            results = {"jaxkern": isolated(monotone_ours), "Clarabel": isolated(monotone_clarabel)}
            report("Monotone regression on 500 rows", results, rtol=1e-3)
        elif work == "quantiles":
            results = {
                "jaxkern": isolated(quantiles_ours),
                "Clarabel": isolated(quantiles_clarabel),
            }
            report("Five quantiles of 300 rows", results, rtol=1e-2)
        elif work == "centres":
            centres()
        elif work == "burgers":
            results = {"jaxkern": isolated(burgers_ours), "NumPy": isolated(burgers_numpy)}
            report("Burgers' equation with 4,200 functionals", results)
        else:
            results = {"jaxkern": isolated(pde_ours), "NumPy": isolated(pde_numpy)}
            report("A nonlinear PDE with 1,924 functionals", results)


if __name__ == "__main__":
    main()

"""`min_norm` beside its peers: `python -m benchmarks.constrained [growth|monotone|first]`.

Every timing starts from the kernel and the grid, and so includes building the matrices. The
program `ipopt` must be on the PATH.
"""

import sys
import time

import numpy as np

from benchmarks.harness import isolated, measure, report

A, DELTA, RHO, K0, LENGTHSCALE = 1 / 3, 0.1, 0.11, 1.0, 10.0
TIMES = np.linspace(0, 40, 41)
X = np.array([0, 0.1, 0.25, 0.3, 0.35, 0.6, 0.8, 1])
Y = np.array([0, 0.01, 0.02, 0.5, 0.95, 0.97, 0.99, 1])


def library():
    import jax

    import jaxkern as jk

    jax.config.update("jax_enable_x64", True)
    return jax, jk


def growth_solver():
    """μ(0) as a function of the unknowns and k(0), and those unknowns."""
    jax, jk = library()
    rate = jk.KernelFunction(jk.Matern12(LENGTHSCALE), TIMES)

    def equations(u, k0):
        def at(t):
            k = k0 + u["dk"].integral(0.0, t)
            mu = u["mu0"] + u["dmu"].integral(0.0, t)
            return (
                u["dk"](t) - (k**A - DELTA * k - 1 / mu),
                u["dmu"](t) + mu * (A * k ** (A - 1) - DELTA - RHO),
            )

        return jax.vmap(at)(TIMES)

    unknowns = {"dk": rate, "dmu": rate, "mu0": 1.0}

    def solve(unknowns, k0):
        return jk.min_norm(unknowns, equations, args=k0).value["mu0"]

    return solve, unknowns


def growth_ours(repeats=50, jitted=False):
    """A plain call traces `equations` again, to see what it computes now. A jitted one does not."""
    solve, unknowns = growth_solver()
    solve = library()[0].jit(solve) if jitted else solve
    return measure(lambda: float(solve(unknowns, K0)), repeats)


def first_call(run):
    began = time.process_time()
    return measure(run, 0) | {"CPU seconds": time.process_time() - began}


def growth_derivative(order):
    solve, unknowns = growth_solver()
    for _ in range(order):
        solve = library()[0].grad(solve, 1)
    return first_call(lambda: float(solve(unknowns, K0)))


def policy_ours():
    """A policy that is applied to its own result, on 12 × 12 states with five shocks."""
    jk = library()[1]
    from tests.rkhs import economies

    return first_call(lambda: int(jk.min_norm(**economies.cycle_problem(12)).steps))


def growth_matrices():
    """The Gram matrix, and the integrals of its columns from zero."""

    def primitive(d):
        return -np.sign(d) * LENGTHSCALE * np.expm1(-np.abs(d) / LENGTHSCALE)

    D = TIMES[:, None] - TIMES
    return np.exp(-np.abs(D) / LENGTHSCALE), primitive(D) - primitive(-TIMES)


def growth_ipopt():
    import pyomo.environ as pyo

    def run():
        (K, integrals), rows = growth_matrices(), range(len(TIMES))
        model = pyo.ConcreteModel()
        model.dk, model.dmu = pyo.Var(rows, initialize=0.0), pyo.Var(rows, initialize=0.0)
        model.mu0, model.equations = pyo.Var(initialize=1.0), pyo.ConstraintList()

        def dot(row, variables):
            return pyo.quicksum(entry * variables[j] for j, entry in enumerate(row.tolist()))

        norm = 0
        for i in rows:
            dk, dmu = dot(K[i], model.dk), dot(K[i], model.dmu)
            k, mu = K0 + dot(integrals[i], model.dk), model.mu0 + dot(integrals[i], model.dmu)
            model.equations.add(dk == k**A - DELTA * k - 1 / mu)
            model.equations.add(dmu == -mu * (A * k ** (A - 1) - DELTA - RHO))
            norm += model.dk[i] * dk + model.dmu[i] * dmu
        model.norm = pyo.Objective(expr=norm)
        pyo.assert_optimal_termination(pyo.SolverFactory("ipopt").solve(model))
        return pyo.value(model.mu0)

    return measure(run, 7)


def growth_slsqp(by_hand):
    """In whitened coordinates, with a Jacobian that is derived by hand or left to SciPy."""
    from scipy.optimize import minimize

    def run():
        K, integrals = growth_matrices()
        n, L = len(K), np.linalg.cholesky(K)
        P = np.linalg.solve(L, integrals.T).T

        def paths(x):
            return K0 + P @ x[:n], x[-1] + P @ x[n:-1]

        def equations(x):
            k, mu = paths(x)
            capital = L @ x[:n] - (k**A - DELTA * k - 1 / mu)
            return np.append(capital, L @ x[n:-1] + mu * (A * k ** (A - 1) - DELTA - RHO))

        def jacobian(x):
            k, mu = (path[:, None] for path in paths(x))
            net = A * k ** (A - 1) - DELTA
            bend = mu * A * (A - 1) * k ** (A - 2)
            return np.block(
                [[L - net * P, -P / mu**2, -1 / mu**2], [bend * P, L + (net - RHO) * P, net - RHO]]
            )

        result = minimize(
            lambda x: (x[:-1] @ x[:-1] / 2, np.append(x[:-1], 0)),
            np.append(np.zeros(2 * n), 1),
            jac=True,
            method="SLSQP",
            constraints={"type": "eq", "fun": equations, "jac": jacobian if by_hand else None},
            tol=1e-9,
        )
        assert result.success, result.message
        return result.x[-1]

    return measure(run, 20)


def monotone_ours(n):
    jax, jk = library()
    grid = np.linspace(0, 1, n)
    f = jk.KernelFunction(jk.Matern52(0.3), np.append(X, grid))

    def through(f, y):
        return jk.evaluate(f, X) - y

    def rising(f, y):
        return jax.numpy.diff(jk.evaluate(f, grid))

    return measure(
        lambda: float(jk.rkhs_norm(jk.min_norm(f, through, rising, args=Y).value)) ** 2, 3
    )


def monotone_clarabel(n):
    """In whitened coordinates, where the objective is diagonal and the rows are triangular."""
    import clarabel
    from scipy import sparse

    def run():
        centers = np.append(X, np.linspace(0, 1, n))
        a = 5**0.5 * np.abs(centers[:, None] - centers) / 0.3
        L = np.linalg.cholesky((1 + a + a**2 / 3) * np.exp(-a) + 1e-14 * np.eye(len(a)))
        rows = sparse.csc_matrix(np.vstack([L[: len(X)], -np.diff(L[len(X) :], axis=0)]))
        cones = [clarabel.ZeroConeT(len(X)), clarabel.NonnegativeConeT(n - 1)]
        settings = clarabel.DefaultSettings()
        settings.verbose = False
        P, right = 2 * sparse.eye(len(L), format="csc"), np.append(Y, np.zeros(n - 1))
        result = clarabel.DefaultSolver(P, np.zeros(len(L)), rows, right, cones, settings).solve()
        assert str(result.status) == "Solved", result.status
        return result.obj_val

    return measure(run, 3 if n < 500 else 1)


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["growth", "monotone", "first"]
    if "first" in chosen:
        results = {
            "a policy with 144 coefficients": isolated(policy_ours),
            "the growth model's derivative": isolated(growth_derivative, 1),
            "its second derivative": isolated(growth_derivative, 2),
        }
        report("First calls", results)
    if "growth" in chosen:
        results = {
            "jaxkern": isolated(growth_ours),
            "jaxkern, under jax.jit": isolated(growth_ours, 50, True),
            "Pyomo + Ipopt": isolated(growth_ipopt),
            "SLSQP": isolated(growth_slsqp, False),
            "SLSQP, Jacobian by hand": isolated(growth_slsqp, True),
        }
        report("Optimal growth on 41 times", results, rtol=1e-5)
    for n in (200, 1000) if "monotone" in chosen else ():
        results = {
            "jaxkern": isolated(monotone_ours, n),
            "Clarabel": isolated(monotone_clarabel, n),
        }
        report(f"Monotone interpolation on {n:,} grid points", results, rtol=1e-5)

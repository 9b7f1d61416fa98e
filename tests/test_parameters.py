from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxkern as jk
from tests.problems import assert_trees_close

GP = jk.GP(jk.RBF([2, 3]) + 4 * jk.Linear(5), jk.ConstantMean(-1), 0.1)


def test_only_positive_leaves_go_to_logarithms_and_back():
    raw = jk.unconstrain(GP)
    assert_trees_close((raw.noise_variance, raw.mean.value), (np.log(0.1), -1))
    assert_trees_close(jk.constrain(raw), GP)


def test_log_jacobian_is_the_determinant_of_constrain():
    flat, unravel = ravel_pytree(jk.unconstrain(GP))
    jacobian = jax.jit(jax.jacfwd(lambda v: ravel_pytree(jk.constrain(unravel(v)))[0]))(flat)
    np.testing.assert_allclose(jk.log_jacobian(unravel(flat)), np.linalg.slogdet(jacobian)[1])


def test_a_concrete_zero_is_structure():
    gp = jk.GP(jk.Polynomial(2, offset=0), noise_variance=0.0)
    assert gp.noise_variance == gp.kernel.offset == 0
    assert jax.tree.leaves(gp) == [1.0]


def test_plain_fields_of_a_users_kernel_become_arrays_or_structure():
    class Custom(jk.Kernel):
        shift: float
        terms: int
        squash: Callable
        mode: str

        def __call__(self, x, z):
            assert self.mode == "sum"
            return sum(self.squash(x - self.shift) @ self.squash(z) for _ in range(self.terms))

    gradient = jax.grad(lambda k: k(1.0, 2.0))(Custom(1, 3, jnp.sin, "sum"))
    assert_trees_close(gradient, -3 * np.sin(2))


def test_a_model_prints_as_a_tree_with_its_values():
    assert repr(GP).splitlines() == [
        "GP",
        "├─ kernel: Sum",
        "│  ├─ kernels[0]: RBF(lengthscale=[2, 3], variance=1)",
        "│  └─ kernels[1]: Scaled",
        "│     ├─ kernel: Linear(variance=5)",
        "│     └─ variance: 4",
        "├─ mean: ConstantMean(value=-1)",
        "├─ noise_variance: 0.1",
        "└─ inference: Exact()",
    ]

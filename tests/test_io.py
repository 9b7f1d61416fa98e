import functools
import json
import os
import pickle
import zipfile

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern.io.names import NAMES
from tests.problems import Cauchy, cloud

X, y = cloud()
GP = jk.GP(jk.Polynomial(2, 0) + 2 * jk.Columns(jk.RBF([1, 2]), [0, 2]), jk.ConstantMean(0.3), 0.1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jk"


def assert_identical(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_objects_come_back_identical(path):
    posterior = jk.condition(GP, X.astype("float32"), y)
    objects = {"kernel": GP.kernel, "gp": GP, "rest": (posterior, posterior.mean_function)}
    jk.save(path, objects)
    assert_identical(jk.load(str(path)), objects)


def warped(seed, activation=jnp.tanh):
    network = eqx.nn.MLP(3, 2, 4, 1, activation=activation, key=jax.random.key(seed))
    return jk.GP(jk.Warped(Cauchy(1 + seed, 2), network), lambda x: x[0])


def test_a_users_code_comes_from_like_and_every_value_from_the_file(path):
    posterior = jk.condition(warped(0), X, y)
    jk.save(path, posterior)
    assert_identical(jk.predict(jk.load(path, like=warped(1)), X), jk.predict(posterior, X))
    with pytest.raises(ValueError, match="model.jk holds Cauchy.*like="):
        jk.load(path)
    with pytest.raises(ValueError, match="holds tanh"):
        jk.load(path, like=warped(0, jax.nn.relu))


def test_arrays_inside_any_pytree_of_a_users_are_kept(path):
    def kernel(scale):
        return jk.Warped(jk.RBF(), jax.tree_util.Partial(jnp.multiply, scale))

    jk.save(path, kernel(2.0))
    assert jk.load(path, like=kernel(5.0))(0, 1) == pytest.approx(np.exp(-2))


def test_float64_keeps_its_digits_while_64_bit_mode_is_off(path):
    jk.save(path, jk.RBF(0.1))
    with jax.enable_x64(False):
        assert all(float(jk.load(name).lengthscale) == 0.1 for name in (path, str(path)))


def test_a_file_cut_anywhere_or_with_a_changed_value_is_refused(path):
    jk.save(path, GP)
    whole = path.read_bytes()
    changed = whole.replace(np.float64(0.3).tobytes(), np.float64(0.4).tobytes())
    for data in [changed, *(whole[:end] for end in range(0, len(whole), 37))]:
        path.write_bytes(data)
        with pytest.raises(ValueError, match="model.jk.*cut short"):
            jk.load(path)


def test_a_foreign_file_is_refused(path):
    for write in (lambda file: pickle.dump(GP, file), lambda file: np.savez(file, X=X)):
        with open(path, "wb") as file:
            write(file)
        with pytest.raises(ValueError, match="model.jk was not written by jaxkern"):
            jk.load(path)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ({"format": 99}, "has format 99.*Upgrade"),
        ({"format": 1, "object": {"class": "Popen", "own": True, "fields": {}}}, "damaged"),
        ({"format": 1, "object": {"class": "RBF", "own": True, "fields": {}}}, "fields"),
        ({"format": 1, "object": {"array": 0}}, "damaged.*allow_pickle"),
    ],
)
def test_a_newer_or_altered_manifest_is_refused(path, manifest, message):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("jaxkern.json", json.dumps(manifest))
        with archive.open("0.npy", "w") as member:
            np.save(member, np.array([{}]))
    with pytest.raises(ValueError, match=f"model.jk .*{message}"):
        jk.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    jk.save(path, GP)
    with pytest.raises(ValueError, match="holds a function"):
        jk.save(path, warped)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        jk.save(path, jk.RBF())
    assert list(path.parent.iterdir()) == [path]
    assert_identical(jk.load(path), GP)


def test_every_exported_class_is_in_the_table_of_saved_names():
    exported = {getattr(jk, name) for name in jk.__all__} - {
        jk.Kernel,
        jk.Inference,
        jk.Likelihood,
        jk.Conditioned,
        jk.Evidence,
    }
    assert {c for c in exported if isinstance(c, type) and issubclass(c, eqx.Module)} <= set(NAMES)


def test_a_users_class_with_a_name_of_the_table_is_not_taken_for_ours(path):
    class RBF(jk.Kernel):
        def __call__(self, x, z):
            return jnp.sum(x * z)

    jk.save(path, (RBF(), jk.RBF()))
    assert [type(kernel) for kernel in jk.load(path, like=RBF())] == [RBF, jk.RBF]


def test_a_flipped_bit_anywhere_is_refused_or_changes_nothing(path):
    kernel = jk.RBF(np.arange(1.0, 700))  # longer than zipfile reads ahead
    jk.save(path, kernel)
    whole, refused = path.read_bytes(), 0
    for place in [*range(420), *range(len(whole) - 420, len(whole))]:
        for bit in (place % 8, (place + 3) % 8):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
            try:
                assert_identical(jk.load(path), kernel)
            except ValueError as error:
                assert "model.jk" in str(error) and "cut short" in str(error)
                refused += 1
    assert refused > 1000


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_permissions(path, mode):
    path.touch()
    path.chmod(mode)
    jk.save(path, GP)
    assert path.stat().st_mode & 0o777 == mode


def test_numpys_scalars_load_as_keys_and_as_options(path):
    method = jk.Vecchia(ordering=np.str_("given"))
    jk.save(path, [{np.int64(1): method, np.float64(2.5): 1j}, {(np.str_("a"), np.True_): 3}])
    assert jk.load(path) == [{1: jk.Vecchia(ordering="given"), 2.5: 1j}, {("a", True): 3}]
    jk.save(path, np.arange(3, dtype=">f8"))
    np.testing.assert_array_equal(jk.load(path), [0, 1, 2])


@pytest.mark.parametrize(
    "value",
    [
        np.array(["a"]),
        np.array(["2024-01-01"], "datetime64[D]"),
        np.ones(1, jnp.bfloat16),
        np.ma.masked_invalid([np.nan]),
        jax.random.key(0),
        {np.datetime64("2024-01-01"): 1},
        {np.bytes_(b"a"): 1},
    ],
    ids=lambda value: str(getattr(value, "dtype", "key")),
)
def test_what_would_not_load_is_refused_before_the_old_file_is_replaced(path, value):
    jk.save(path, GP)
    with pytest.raises(ValueError, match="obj holds an array of"):
        jk.save(path, {"value": value})
    assert_identical(jk.load(path), GP)


@pytest.mark.parametrize(
    ("copies", "shape", "compression", "message"),
    [
        (5000, (2**18,), zipfile.ZIP_STORED, "named twice"),
        (1, (10**6, 10**6), zipfile.ZIP_STORED, "too short for the shape"),
        (1, (2**18,), zipfile.ZIP_DEFLATED, "would unpack to"),
    ],
)
def test_a_small_file_cannot_ask_for_much_memory(path, copies, shape, compression, message):
    items = {"sequence": "list", "items": [{"array": 0}] * copies}
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("jaxkern.json", json.dumps({"format": 2, "object": items}))
        with archive.open("0.npy", "w") as member:
            header = {"descr": "<f8", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(member, header)
            member.write(bytes(2**21))
    with pytest.raises(ValueError, match=f"model.jk .*{message}"):
        jk.load(path)


def test_another_lambda_in_the_same_place_is_refused(path):
    def load(mean):
        return jk.load(path, like=jk.GP(jk.RBF(), mean))

    slope = 3.0
    jk.save(path, jk.GP(jk.RBF(), lambda x: slope * jnp.abs(x[0]) + 1))
    in_a_script = eval("lambda t: slope * jnp.abs(t[0]) + 1", {"slope": 3.0, "jnp": jnp})
    assert load(in_a_script).mean([-2.0]) == 7
    for other in (
        lambda x: slope * jnp.abs(x[0]) - 1,
        lambda x: slope * jnp.abs(x[1]) + 1,
        lambda x: slope * jnp.exp(x[0]) + 1,
        lambda x: slope * (jnp.abs(x[0]) + 1),
    ):
        with pytest.raises(ValueError, match="<lambda> that is not the one"):
            load(other)
    jk.save(path, jk.GP(jk.RBF(), functools.partial(jnp.sum, axis=0)))
    with pytest.raises(ValueError, match="partial that is not the one"):
        load(functools.partial(jnp.max, axis=0))

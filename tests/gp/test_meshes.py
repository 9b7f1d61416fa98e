import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxkern as jk
from tests.gp import on_devices
from tests.gp.on_devices import data, model, results

LOOPBACK_ONLY = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def run(*arguments, prefix=()):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(jk.__file__).parents[1])}
    command = [*prefix, sys.executable, on_devices.__file__, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "rematerialization" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "n"), [("Sparse", 8302), ("Iterative", 1031), ("Variational", 1031)]
)
def test_four_devices_give_the_results_of_one(method, n):
    found = run("virtual", method, n)
    np.testing.assert_allclose(found["results"], results(model(method, None), *data(n)), 1e-7, 1e-8)
    assert "explicit axes" in found["refusal"]


@pytest.mark.slow
def test_two_processes_that_each_hold_their_own_rows_give_the_results_of_one():
    if not shutil.which("unshare") or subprocess.run([*LOOPBACK_ONLY, "true"]).returncode:
        pytest.skip("needs a network namespace with only loopback: unshare -rn, and ip")
    first, second = run("hosts", 8302, prefix=LOOPBACK_ONLY)
    assert first == second and first["rows"] == 4151 and not first["moves rows"]
    np.testing.assert_allclose(first["results"], results(model("Sparse", None), *data(8302)), 1e-8)

"""The programs of test_meshes.py, which need processes of their own. Each prints one JSON line."""

import json
import subprocess
import sys

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxkern as jk

COORDINATOR = "127.0.0.1:47321"  # inside a network namespace that holds nothing else


def data(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 2))
    return X, np.sin(X[:, 0]) + 0.1 * rng.normal(size=n)


def model(method, mesh):
    if method == "Variational":
        inference = jk.Variational(data(10)[0], mesh=mesh)
        return jk.LatentGP(jk.RBF(), jk.StudentT(), inference=inference, tol=1e-11)
    if method == "Sparse":
        inference = jk.Sparse(data(10)[0], mesh=mesh)
    else:
        inference = jk.Iterative(rank=50, tol=1e-10, variance_tol=1e-9, probes=3, mesh=mesh)
    return jk.GP(jk.RBF(), jk.ConstantMean(), 0.1, inference)


def results(gp, X, y):
    given = {"offset": y / 4, "weight": 1 + y**2}
    found = jax.value_and_grad(jk.log_marginal_likelihood)(gp, X, y, given=given)
    prediction = jk.predict(jk.condition(gp, X, y, given=given), data(3)[0] + 0.5)
    return ravel_pytree(jax.device_get((found, prediction)))[0].tolist()


def virtual(method, n):
    jax.config.update("jax_num_cpu_devices", 4)
    explicit = (jax.sharding.AxisType.Explicit,) * 2
    mesh, (X, y) = jax.make_mesh((2, 2), ("a", "b"), axis_types=explicit), data(int(n))
    found = {"results": results(model(method, mesh), X, y)}
    try:
        split = jax.device_put((X[:8], y[:8]), NamedSharding(mesh, PartitionSpec("a")))
        jk.log_marginal_likelihood(model(method, mesh), *split)
    except ValueError as error:
        found["refusal"] = str(error)
    print(json.dumps(found))


def host(index, n):
    index, n = int(index), int(n)
    jax.distributed.initialize(
        COORDINATOR, 2, index, coordinator_bind_address=COORDINATOR, initialization_timeout=60
    )
    mesh = Mesh(jax.devices(), ("rows",))
    rows = NamedSharding(mesh, PartitionSpec("rows"))
    X, y = (jax.make_array_from_process_local_data(rows, np.split(a, 2)[index]) for a in data(n))
    gp = model("Sparse", mesh)
    program = jax.jit(jax.grad(jk.log_marginal_likelihood)).lower(gp, X, y).compile().as_text()
    found = {
        "results": results(gp, X, y),
        "rows": sum(len(shard.data) for shard in X.addressable_shards),
        "moves rows": any(op in program for op in ("all-gather", "all-to-all", "-permute")),
    }
    print(json.dumps(found), flush=True)


def hosts(n):
    command = [sys.executable, __file__, "host"]
    started = [subprocess.Popen([*command, i, n], stdout=subprocess.PIPE, text=True) for i in "01"]
    try:
        lines = [process.communicate(timeout=120)[0].splitlines()[-1] for process in started]
        print(json.dumps([json.loads(line) for line in lines]))
    finally:
        for process in started:
            process.kill()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    {"virtual": virtual, "host": host, "hosts": hosts}[sys.argv[1]](*sys.argv[2:])

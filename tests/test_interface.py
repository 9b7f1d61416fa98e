import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

MODULES = ["jaxkern", "jaxkern.bayesopt", "jaxkern.observe", "jaxkern.plot", "jaxkern.sklearn"]


def _signature(function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(inspect.Signature(bare)).replace(repr(dataclasses.MISSING), "MISSING")
    return re.sub(r"\bself(, )?| object at 0x\w+", "", text)


def interface():
    """A line for each public name, attribute and method, with its arguments."""
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            public, name = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(public):
                yield name + _signature(public)
            elif issubclass(public, Exception):
                yield f"{name}: {public.__base__.__name__}"
            else:
                yield from _class(name, public)


# Users get these from the library and never build them.
RESULTS = {"NoisyPrediction", "FitResult", "Posterior", "Prediction", "SearchResult", "Solution"}
RESULTS |= {"Diagnostics", "DiscretePrediction", "FunctionDraws", "Observations", "Summary"}
RESULTS |= {"MixedPrediction", "Mixture"}


HOOKS = {
    "Kernel": ["__call__", "_features", "_block", "_diagonal", "_start", "_smoothness"],
    "Likelihood": ["_allows", "_guess", "_conditional_moments", "_cdf"],
    "Inference": [
        "_evidence",
        "_condition",
        "_prepare",
        "_update",
        "_leave_one_out",
        "_sample_prior",
    ],
}


def _class(name, cls):
    hooks = HOOKS.get(cls.__name__, [])
    is_tuple = issubclass(cls, tuple)
    yield name + ("" if cls.__name__ in RESULTS or is_tuple else _signature(cls.__init__))
    members = (
        {f.name: None for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    )
    for base in cls.__mro__:
        if base.__module__.startswith("jaxkern"):
            members = vars(base) | members
    for member, value in sorted(members.items()):
        # scikit-learn adds methods named set_*_request.
        if not member.startswith("_") and not member.endswith("_request") or member in hooks:
            yield f"{name}.{member}" + (_signature(value) if inspect.isfunction(value) else "")


def test_the_public_interface_is_the_recorded_one():
    # A release may add lines, and keyword arguments with defaults. It may change nothing else.
    recorded = Path(__file__).with_name("public_interface.txt").read_text().splitlines()
    assert list(interface()) == recorded


def test_importing_changes_no_setting_and_loads_no_edge_library():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxkern
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"matplotlib", "sklearn", "pandas", "polars", "torch"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", program], check=True)

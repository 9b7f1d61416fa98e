import functools
import gc
import os
from pathlib import Path

import hypothesis
import jax
import jax.experimental
import matplotlib
import pandas as pd
import pytest

import jaxkern as jk
from jaxkern.optimise import lbfgs
from jaxkern.runtime import programs

# Most of the suite's time is compilation. So the workers and later runs share what is compiled, and
# XLA optimises only for tests marked `heavy`, with its older, quicker code generator where it has
# one. With JAXKERN_PLAIN_XLA=1, as in `make test-release`, it compiles as it does for users.
QUICK = not os.environ.get("JAXKERN_PLAIN_XLA")
if QUICK:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.__version_info__ < (0, 11):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

jax.config.update("jax_enable_x64", True)
if jax.__version_info__ < (0, 8):
    jax.enable_x64 = jax.experimental.enable_x64
matplotlib.use("Agg")
gc.set_threshold(100_000, 50, 100)  # JAX's caches make each full collection slow
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("quick")


NO_DATA = "is not in the folder that JAXKERN_DATA names"


def pytest_terminal_summary(terminalreporter):
    count = sum(NO_DATA in str(r.longrepr) for r in terminalreporter.stats.get("skipped", []))
    if count:
        terminalreporter.write_line(
            f"{count} tests on reference data were skipped: set JAXKERN_DATA to run them.",
            yellow=True,
        )


@pytest.fixture(scope="session")
def dataset():
    """Reads a public data set by name. Their licences keep them out of the repository.

    | name | columns | credit |
    |---|---|---|
    | mauna_loa | year, month, t, co2 | Keeling and Whorf, as in GPstuff |
    | snelson | x, y | Snelson and Ghahramani, as in GPflow |
    | mcycle | times, accel | Silverman, as in R's MASS |
    | meuse | x, y, zinc, ... | Rikken and van Rijn; Pebesma, as in R's sp |
    | concrete | eight inputs, strength | Yeh; the UCI repository |
    | kin40k | fold, x1 to x8, y | the Delve family |
    | pima | seven inputs, test, diabetes | Smith et al.; Ripley's split, as in R's MASS |
    | banana | x1, x2, label | Rätsch |
    | coal_yearly | year, disasters | Jarrett, binned by year |
    | neal_outliers | x, y, test | Neal, as in GPstuff |
    | rectangles | row, col, height, width, label, test | after Larochelle et al. |
    | meuse_grid | x, y, dist, ... | Pebesma, as in R's sp |
    | jura | x, y, Cd, Ni, Zn, test, ... | Atteia et al.; Goovaerts, as in R's gstat |
    | births | date, births, holiday | the National Vital Statistics System, as in R's mosaicData |
    | sleepstudy | Reaction, Days, Subject | Belenky et al., as in R's lme4 |
    | cbpp | herd, incidence, size, period | Lesnoff et al., as in R's lme4 |
    | chick_weight | weight, Time, Chick | Crowder and Hand, as in R's datasets |
    | wages | idcode, t, five inputs, ln_wage | the National Longitudinal Survey |
    | heaton_modis | lon, lat, temp, test | NASA's MODIS; Heaton et al. |
    | pm10 | station, x, y, date, PM10, part | the European Environment Agency, as in R's gstat |
    | ames | twelve inputs, Sale_Price, test | De Cock, as in R's modeldata |
    | loaloa | lon, lat, examined, infected, elevation, ndvi | Diggle et al., as in R's PrevMap |
    | leukemia | days, died, age, sex, wbc, deprivation | Henderson et al., as in GPstuff |
    | wine_ratings | rating, temp, contact, judge | Randall, as in R's ordinal |
    """

    def read(name):
        path = Path(os.environ.get("JAXKERN_DATA", "data")) / f"{name}.csv"
        if not path.exists():
            pytest.skip(f"{name}.csv {NO_DATA}")
        return pd.read_csv(path)

    return read


@pytest.fixture
def co2(dataset):
    """The model and data of Rasmussen and Williams (2006), section 5.4.3."""
    data = dataset("mauna_loa").query("year <= 2003")
    kernel = (
        jk.RBF(67, 66**2)
        + jk.RBF(90, 2.4**2) * jk.Periodic(1.3, 1, 1)
        + jk.RationalQuadratic(1.2, 0.66**2, 0.78)
        + jk.RBF(1.6 / 12, 0.18**2)
    )
    return jk.GP(kernel, noise_variance=0.19**2), data.t, data.co2 - data.co2.mean()


@pytest.fixture
def evaluations(monkeypatch):
    """A list that gains an entry for each evaluation that L-BFGS makes on the host."""
    seen, advance = [], lbfgs.advance
    monkeypatch.setattr(lbfgs, "advance", lambda *args: seen.append(None) or advance(*args))
    return seen


@pytest.fixture
def accelerator(monkeypatch):
    """Runs on this machine the arithmetic that is compiled for a GPU or a TPU."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, default, **_: default(*a))
    monkeypatch.setattr(programs, "_jitted", functools.cache(programs._jitted.__wrapped__))


def pytest_runtest_setup(item):
    light = QUICK and not item.get_closest_marker("heavy")
    jax.config.update("jax_disable_most_optimizations", light)

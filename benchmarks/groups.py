"""Whole fits under `Panel`: wages beside lme4, and a million rows beside a tenth of them.

lme4 needs an `Rscript` on the PATH that has it. Without one, its row is left out.
"""

import argparse
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import dataset, isolated, measure, report

FIXED = ["grade", "age", "ttl_exp", "tenure", "south"]
LME4 = f"""
suppressMessages(library(lme4))
data <- read.csv(commandArgs(TRUE)[1])
formula <- ln_wage ~ {" + ".join(FIXED)} + (1 | idcode) + (0 + t | idcode)
for (i in 1:6) cat(system.time(model <- lmer(formula, data))[["elapsed"]], "")
cat(format(as.numeric(logLik(model)), digits = 15))
"""


def _fit(table, y, fixed, within, repeats):
    import jaxkern as jk

    kernels = {"slopes": jk.Linear(), "curves": jk.Matern32()}
    own = jk.Grouped(jk.Columns(kernels[within], ["t"]), "idcode")
    gp = jk.GP(jk.Grouped(jk.Constant(), "idcode") + own, jk.Trend(fixed), inference=jk.Panel())

    def run():
        result = jk.fit(gp, table, y)
        assert result.converged
        return -float(result.losses[-1])

    return measure(run, repeats)


def wages_jaxkern():
    data = dataset("wages")
    return _fit(data, data.ln_wage, FIXED, "slopes", 5)


def wages_lme4():
    with tempfile.TemporaryDirectory() as folder:
        dataset("wages").to_csv(path := Path(folder) / "wages.csv", index=False)
        (script := Path(folder) / "wages.R").write_text(LME4)
        output = subprocess.run(["Rscript", script, path], capture_output=True, check=True).stdout
    first, *later, value = map(float, output.split())
    return {"value": value, "first": first, "seconds": statistics.median(later)}


def simulated(groups, within, repeats):
    """Ten rows for each group on average, in groups of unequal size and in no order."""
    rng, n = np.random.default_rng(0), 10 * groups
    labels = rng.permutation(np.r_[np.arange(groups), rng.integers(groups, size=n - groups)])
    table = pd.DataFrame({"idcode": labels, "t": rng.uniform(-1, 1, n), "x": rng.normal(size=n)})
    level, slope = rng.normal(size=(2, groups))[:, labels]
    own = slope * table.t if within == "slopes" else np.sin(2 * table.t + 3 * slope)
    y = 1 + 0.5 * table.x + level + 0.5 * own + 0.3 * rng.normal(size=n)
    return _fit(table, y, ["x", "t"], within, repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["wages", "slopes", "curves"])
    only = parser.parse_args().only
    if only in (None, "wages"):
        results = {"jaxkern": isolated(wages_jaxkern)}
        results |= {"lme4": wages_lme4()} if shutil.which("Rscript") else {}
        report("wages: 28,013 rows in 4,696 groups", results, 1e-6)
    for within, most, repeats in ("slopes", 100_000, 1), ("curves", 10_000, 0):
        if only in (None, within):
            sizes = {f"{10 * g:,} rows": g for g in (most // 10, most)}
            results = {name: isolated(simulated, g, within, repeats) for name, g in sizes.items()}
            report(f"random intercepts and {within}, ten rows for each group", results)

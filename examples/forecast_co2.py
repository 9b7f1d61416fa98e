"""Forecast the carbon dioxide at Mauna Loa (Keeling and Whorf) with a composite kernel."""

import numpy as np
from statsmodels.datasets import co2

import jaxkern as jk
from jaxkern import plot

monthly = co2.load_pandas().data.co2.resample("MS").mean().dropna()
t, y = np.asarray(monthly.index.year + (monthly.index.month - 0.5) / 12), monthly.to_numpy()
past = t < 1997

# A Matérn trend can change its slope; an RBF would extrapolate with too much confidence.
trend = jk.Matern32(lengthscale=100, variance=50**2)
season = jk.RBF(lengthscale=100, variance=2**2) * jk.Periodic(period=1)
weather = jk.Matern12(lengthscale=1, variance=0.5**2)
gp = jk.GP(trend + season + weather, jk.ConstantMean(340), noise_variance=0.2**2)

# A year is a year, and the product needs only one variance.
posterior = jk.infer(
    gp,
    t[past],
    y[past],
    frozen=lambda gp: [(k := gp.kernel.kernels[1].kernels[1]).period, k.variance],
)
print(posterior)

forecast = jk.predict(posterior, t[~past], noisy=True)
lower, upper = forecast.interval(0.95)
print(f"Held out: {np.sum(~past)} months from 1997 on")
print(f"RMSE: {np.sqrt(np.mean((forecast.mean - y[~past]) ** 2)):.2f} ppm")
print(f"Coverage of the 95% interval: {np.mean((lower <= y[~past]) & (y[~past] <= upper)):.0%}")

recent = t >= 1985
ax = plot.band(posterior, np.linspace(1985, 2008, 700), data=(t[recent], y[recent]), noisy=True)
ax.axvline(1997, color="grey", linestyle=":")
ax.set(xlabel="year", ylabel="CO₂ (ppm)", title="Mauna Loa, forecast from the data before 1997")
ax.figure.savefig("forecast_co2.png", dpi=130)
print("Wrote forecast_co2.png")

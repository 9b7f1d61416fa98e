"""The kernels' formulas and their algebra."""

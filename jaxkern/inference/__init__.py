"""The methods that solve Gaussian regression, and the reductions of other problems to it."""

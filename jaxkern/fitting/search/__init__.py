"""The default fit, which searches for an optimum from several starts."""

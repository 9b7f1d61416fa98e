"""Estimators and constrained problems whose solutions are functions in an RKHS."""

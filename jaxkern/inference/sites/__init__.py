"""Gaussian approximations to a posterior whose likelihood is not Gaussian."""

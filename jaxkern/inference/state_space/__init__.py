"""Inference in linear time on one column."""

"""Gaussian processes on a line, in linear time: their states, and the recursions on those."""

"""Benchmarks beside other libraries. Each module runs as `python -m benchmarks.<name>`."""

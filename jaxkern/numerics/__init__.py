"""Linear algebra and solvers on arrays and callables; nothing here knows about kernels."""

"""What is computed from a kernel and rows: Gram matrices, products, solves and draws."""

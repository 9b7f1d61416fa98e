"""What follows from a kernel's formula: its spectrum, its random functions and its integrals."""

"""Matrix-free inference."""

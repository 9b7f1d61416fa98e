"""How observations depend on the latent function."""

"""How work is compiled, looped, tiled and held to memory, and all that reads JAX's internals."""

"""How work is compiled, tiled, shared between devices and held to memory."""

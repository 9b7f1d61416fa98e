"""The kernels of geostatistics."""

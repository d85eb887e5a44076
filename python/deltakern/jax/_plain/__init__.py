"""The ops in plain JAX, for devices that the library has no kernels for. Their input is valid."""

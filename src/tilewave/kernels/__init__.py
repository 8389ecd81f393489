"""Device functions that the ops' kernels share."""

"""Parts that CPU kernels share. Only `primitives` knows the instruction set."""

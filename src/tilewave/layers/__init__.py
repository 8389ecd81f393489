"""The parts that architectures are made of. Each is a frozen record of its weights, with a `load` and a call."""

"""The operations. Each has its public calls and checks, a float64 reference, and its back ends."""

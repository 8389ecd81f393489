"""Networks that draft tokens for a decoder. Each file builds one from a `WeightLoader` and its target."""

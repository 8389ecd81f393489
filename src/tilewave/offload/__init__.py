"""Runs a model that is larger than its GPU, with some weights in host memory. The KV cache stays on the GPU."""

"""Runs a model that is larger than its GPU, with some weights in host memory or some layers on other GPUs."""

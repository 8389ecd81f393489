"""Continuous batching: requests, their pages, and the steps that run them."""

"""Runs a matrix of benchmarks, and keeps each result in a folder."""

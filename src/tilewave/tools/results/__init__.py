"""Benchmark results, tilewave's and llama.cpp's: reading, comparing and showing them."""

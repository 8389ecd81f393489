"""Registers, spills and matrix instructions: of tilewave's own kernels, or of any project's build log."""

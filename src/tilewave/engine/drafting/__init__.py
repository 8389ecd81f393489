"""Speculative decoding: who drafts for a request, and how many tokens."""

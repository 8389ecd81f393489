"""The KV cache: its memory, the budget that bounds it, which sequence holds what, and the prefix cache."""

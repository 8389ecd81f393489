"""OpenAI's HTTP interface over the engine."""

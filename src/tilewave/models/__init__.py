"""Running language models: loading, the decoder, sampling and generation."""

"""Images: how they are decoded, the towers that turn them into embeddings, and their places in a prompt."""

"""ggml's block formats, and the tensors that hold them."""

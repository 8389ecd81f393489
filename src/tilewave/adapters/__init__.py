"""tilewave's attention behind transformers' interface."""

"""The reference training loop and its checkpoints."""

"""Reads and writes tensors of any layout and dtype. It knows nothing of optimizers or ranks."""

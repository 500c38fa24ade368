"""Looks inside the model: where a NaN began, each layer's figures, and attention logits."""

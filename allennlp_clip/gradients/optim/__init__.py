"""Optimizers and scalers: what they own, how they step, and how to make them skip."""

"""Looks at a model's forward passes: where a NaN began, each layer's statistics, and QK-clip."""

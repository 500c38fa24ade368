"""Compares clipping rules on small models. `make study DATA=<folder>` runs it."""

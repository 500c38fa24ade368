"""Judges a run's health from its losses, norms and metrics."""

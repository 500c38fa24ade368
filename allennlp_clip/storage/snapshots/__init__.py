"""Copies of a run's state in memory, which can be put back."""

"""Warns of a run that diverges, stops it, or rolls it back."""

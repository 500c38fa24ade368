"""Tells whether a run is learning, from its figures alone."""

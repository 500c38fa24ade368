"""Writes and reads the files in a run's folder."""

"""Writes and reads the step log, and the files beside it."""

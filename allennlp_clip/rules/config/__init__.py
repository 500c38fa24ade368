"""Builds a clipper from a config block."""

"""Turns a block into a clipper, and back."""

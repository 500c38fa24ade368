"""Compares clipping rules on a part-of-speech tagger. `make study DATA=<folder>` runs it."""

"""The base classes, then one rule per file."""

"""The changes that this package makes to AllenNLP itself."""

"""Changes to AllenNLP itself, which are made when the package is imported."""

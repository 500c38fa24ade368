"""The AllenNLP trainer, its commands and its plugin."""

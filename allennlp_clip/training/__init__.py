"""All that imports AllenNLP: the trainer, the subcommands, and patches to AllenNLP itself."""

"""All that imports AllenNLP: the trainer, the guards, the mends and the subcommands."""

"""What a pipeline attaches to a training loop."""

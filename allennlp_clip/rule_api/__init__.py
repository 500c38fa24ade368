"""What a rule is built on: the bases, the parser of blocks, saved state and the runner."""

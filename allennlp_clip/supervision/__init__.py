"""The parts of a pipeline: what it keeps about a live run, and what it watches for."""

"""One small reader for each framework's files. All give the same `Log`."""

"""What a run writes and reads again: its step log, its saved state and its snapshots."""

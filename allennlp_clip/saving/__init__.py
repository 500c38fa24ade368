"""Saved state: what a checkpoint holds, and the copies in memory that a run can go back to."""

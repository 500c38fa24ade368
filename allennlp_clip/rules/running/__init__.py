"""Runs a rule on each step, and saves and resumes its state."""

"""Runs a rule on one step's gradients, for any caller."""

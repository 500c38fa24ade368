"""Proofs of mistakes that leave a run alive and quietly wrong. docs/checks.md lists them."""

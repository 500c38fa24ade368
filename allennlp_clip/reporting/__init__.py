"""Metrics, logs and reports. These read results, and never gradients."""

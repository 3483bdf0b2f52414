"""Errors, logs and files: what every other folder may use."""

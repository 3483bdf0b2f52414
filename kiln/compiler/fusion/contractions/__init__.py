"""Stages for matmuls and convolutions."""

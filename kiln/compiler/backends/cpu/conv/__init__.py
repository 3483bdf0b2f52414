"""Convolution's algorithms."""

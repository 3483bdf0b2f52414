"""Fused attention, for panels of queries and for single ones."""

"""Finds attention, and makes stages of it."""

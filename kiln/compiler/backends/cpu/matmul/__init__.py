"""Contractions: instructions, packed panels and register tiles."""

"""Contractions: tiles, slabs in shared memory, and epilogues."""

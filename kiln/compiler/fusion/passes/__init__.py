"""Passes that decide what is stored, in which order, and what shares a kernel."""

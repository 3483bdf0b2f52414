"""Run the original, and models that derive from it, each in a disposable process."""

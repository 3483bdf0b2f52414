"""Pure functions from outputs and noise to a verdict. Nothing here runs a model."""

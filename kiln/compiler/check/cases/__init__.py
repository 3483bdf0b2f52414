"""Choose the sizes and the values to check on. Nothing here runs a model."""

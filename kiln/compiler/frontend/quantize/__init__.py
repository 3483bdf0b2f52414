"""Graph rewrites for the precisions int8 and int4."""

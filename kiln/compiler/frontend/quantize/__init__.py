"""Graph rewrites for `precision: "int8"`."""

"""What a loaded graph is, for every later stage: its usual sizes, its decoder, what amplifies rounding."""

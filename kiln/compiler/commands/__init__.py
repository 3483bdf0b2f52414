"""What runs on a model or an artifact without a compile."""

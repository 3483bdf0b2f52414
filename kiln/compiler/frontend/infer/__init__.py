"""Gives every value its type, its shape in terms of the input sizes, and its content where that is known."""

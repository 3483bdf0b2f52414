"""Writes the expressions of a tensor program as TVM's TIR, for any device."""

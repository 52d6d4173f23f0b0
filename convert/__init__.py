"""Tensor files and two-way name tables. NumPy in and out; nothing here knows the models."""

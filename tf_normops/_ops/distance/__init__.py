"""Distances and similarities, row by row and of all pairs."""

"""Chooses the rows of each step."""

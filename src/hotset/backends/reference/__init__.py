"""The NumPy backend, which defines every op."""

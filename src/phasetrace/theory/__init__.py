"""The papers' linear models, in NumPy."""

"""The experiments on the geometry of representations (Li et al.). Each module here is one recipe."""

"""The experiments on the geometry of representations (Li et al.)."""

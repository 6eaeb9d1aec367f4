"""Compute the log-probabilities of given tokens."""

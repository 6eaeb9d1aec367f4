"""The log-probabilities of given tokens."""

"""The spectrum of a feature covariance, its metrics and their intervals."""

"""The files inside a run's folder."""

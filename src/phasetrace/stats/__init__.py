"""Statistics on plain arrays: spectra, confidence intervals, correlations and phases. Nothing here needs a model."""

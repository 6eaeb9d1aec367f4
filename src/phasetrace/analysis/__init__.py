"""Numbers about whole runs: phases, comparisons, correlations, forecasts and warnings. Nothing here draws."""

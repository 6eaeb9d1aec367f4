from phasetrace.analysis.comparisons import compare_stages as compare_stages  # TEMP

from phasetrace.stats.arrays import Array as Array  # TEMP

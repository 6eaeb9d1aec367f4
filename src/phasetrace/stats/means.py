from phasetrace.stats.mean_intervals import mean_estimate as mean_estimate  # TEMP
from phasetrace.stats.mean_intervals import paired_estimate as paired_estimate  # TEMP
from phasetrace.stats.mean_intervals import ratio_change_estimate as ratio_change_estimate  # TEMP
from phasetrace.stats.mean_intervals import share_estimate as share_estimate  # TEMP

from phasetrace.stats.spearman import change_estimate as change_estimate  # TEMP
from phasetrace.stats.spearman import correlation_estimate as correlation_estimate  # TEMP
from phasetrace.stats.spearman import resampled_spearman as resampled_spearman  # TEMP

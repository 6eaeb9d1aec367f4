from phasetrace.stats.geometry.feature_samples import FeatureSample as FeatureSample  # noqa  # TEMP
from phasetrace.stats.geometry.feature_samples import GROUPS as GROUPS  # TEMP
from phasetrace.stats.geometry.feature_samples import RowSample as RowSample  # TEMP
from phasetrace.stats.geometry.feature_samples import TokenSample as TokenSample  # TEMP
from phasetrace.stats.geometry.feature_samples import statistics_bytes as statistics_bytes  # TEMP
from phasetrace.stats.geometry.feature_samples import token_sample_bytes as token_sample_bytes  # TEMP

from phasetrace.analysis.forecast.rows import ForecastSettings as Filtering  # noqa  # TEMP
from phasetrace.analysis.forecast.rows import add_forecast as add_forecast  # TEMP

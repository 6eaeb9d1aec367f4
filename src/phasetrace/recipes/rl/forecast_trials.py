from phasetrace.recipes.rl.support.forecast_trials import TrialSettings as TrialSizes  # noqa  # TEMP
from phasetrace.recipes.rl.support.forecast_trials import run_trial as trial  # noqa  # TEMP

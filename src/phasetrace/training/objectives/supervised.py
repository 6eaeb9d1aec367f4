from phasetrace.training.objectives.ntp import NTP as NTP  # TEMP
from phasetrace.training.objectives.sft import SFT as SFT  # TEMP

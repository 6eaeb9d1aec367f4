from phasetrace.training.objectives.grpo import GRPO as GRPO  # TEMP
from phasetrace.training.objectives.reinforce import REINFORCE as REINFORCE  # TEMP

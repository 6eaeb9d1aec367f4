from phasetrace.models.temporary_modes import checkpoint_activations as recomputing  # noqa  # TEMP
from phasetrace.models.temporary_modes import eval_mode as evaluating  # noqa  # TEMP
from phasetrace.models.temporary_modes import fork_random_state as own_random_state  # noqa  # TEMP
from phasetrace.models.temporary_modes import patch_forwards as replaced_forwards  # noqa  # TEMP
from phasetrace.models.temporary_modes import plain_inference as restoring_model_state  # noqa  # TEMP

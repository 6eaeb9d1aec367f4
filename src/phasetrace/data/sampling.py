from phasetrace.data.seeded_random import random_order as random_order  # TEMP

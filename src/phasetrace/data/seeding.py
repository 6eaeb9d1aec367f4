from phasetrace.data.seeded_random import seed_of as seed_of  # TEMP
from phasetrace.data.seeded_random import shuffled as shuffled  # TEMP
from phasetrace.data.seeded_random import uniforms as uniforms  # TEMP

from phasetrace.analysis.training.headlines import headlines_in as headlines_in  # TEMP
from phasetrace.analysis.training.long_answers import hidden_skill as hidden_skill  # TEMP
from phasetrace.analysis.training.long_answers import nothing_to_amplify as nothing_to_amplify  # TEMP

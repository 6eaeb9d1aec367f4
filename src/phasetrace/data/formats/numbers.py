from phasetrace.data.formats.number_parsing import possible_marks as possible_marks  # TEMP
from phasetrace.data.formats.number_parsing import without_spaces as without_spaces  # TEMP

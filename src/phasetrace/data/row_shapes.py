from phasetrace.data.training_rows import Example as Example  # noqa  # TEMP
from phasetrace.data.training_rows import COLUMNS as COLUMNS  # TEMP
from phasetrace.data.training_rows import common_length as common_length  # TEMP
from phasetrace.data.training_rows import template_options as template_options  # TEMP
from phasetrace.data.training_rows import context_in as context_in  # TEMP
from phasetrace.data.training_rows import system_in as system_in  # TEMP
from phasetrace.data.training_rows import example_of as example_of  # TEMP

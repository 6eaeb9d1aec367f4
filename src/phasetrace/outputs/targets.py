# mypy: implicit-reexport
from phasetrace.outputs.output_file import OutputFile as Target  # noqa  # TEMP
from phasetrace.outputs.output_file import input_files_of as sources_of  # noqa  # TEMP

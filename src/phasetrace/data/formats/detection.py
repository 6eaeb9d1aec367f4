from phasetrace.data.formats.file_kinds import DELIMITED as DELIMITED  # noqa  # TEMP
from phasetrace.data.formats.file_kinds import output_table_kind as own_columns  # noqa  # TEMP
from phasetrace.data.formats.file_kinds import output_kind as own_output  # noqa  # TEMP

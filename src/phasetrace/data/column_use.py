from phasetrace.data.unused_columns import ColumnUse as ColumnUse  # TEMP

from phasetrace.data.dataset_splits import Use as Use  # TEMP

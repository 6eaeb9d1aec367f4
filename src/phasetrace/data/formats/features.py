from phasetrace.data.formats.feature_matrices import read_features as read_features  # TEMP

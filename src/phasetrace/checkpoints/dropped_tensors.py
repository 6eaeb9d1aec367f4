from phasetrace.checkpoints.outdated_results import refingerprint_if_outdated as apart_from_dropped  # noqa  # TEMP

from phasetrace.analysis.training.seed_groups import read_studies as read_studies  # TEMP

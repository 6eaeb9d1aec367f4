from phasetrace.analysis.comparisons import compare_checkpoints as compare_checkpoints  # TEMP
from phasetrace.analysis.comparisons import comparisons_in as comparisons_in  # TEMP
from phasetrace.report.sections.behaviour_findings import comparison_sentences as comparison_sentences  # TEMP

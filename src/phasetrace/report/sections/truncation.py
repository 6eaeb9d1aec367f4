from phasetrace.analysis.truncation_warnings import all_cut_reason as all_cut_reason  # TEMP
from phasetrace.analysis.truncation_warnings import training_truncation_warnings as training_truncation_warnings  # TEMP
from phasetrace.analysis.truncation_warnings import truncation_sentence as truncation_sentence  # TEMP
from phasetrace.analysis.truncation_warnings import truncation_warnings as truncation_warnings  # TEMP

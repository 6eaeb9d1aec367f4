from phasetrace.analysis.traces import read_behaviour as read_behaviour  # TEMP
from phasetrace.analysis.warnings import behaviour_warnings as behaviour_warnings  # TEMP
from phasetrace.report.sections.behaviour_tables import behaviour_tables as behaviour_tables  # TEMP

from phasetrace.data.probe_texts import FINEWEB as FINEWEB  # noqa  # TEMP
from phasetrace.data.probe_texts import texts_in as texts_in  # TEMP
from phasetrace.data.probe_texts import Probe as Probe  # TEMP
from phasetrace.data.probe_texts import PAPER_TEXTS as PAPER_TEXTS  # TEMP
from phasetrace.data.probe_texts import probe_of as probe_of  # TEMP
from phasetrace.data.probe_texts import read_probe as read_probe  # TEMP
from phasetrace.data.probe_texts import wanted_columns as wanted_columns  # TEMP
from phasetrace.data.builtin_texts import BUILTIN as BUILTIN  # TEMP
from phasetrace.data.records import TEXT_COLUMNS as TEXT_COLUMNS  # TEMP
from phasetrace.data.formats.text_files import replace_surrogates as whole_characters  # noqa  # TEMP

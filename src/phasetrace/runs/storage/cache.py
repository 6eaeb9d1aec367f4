# mypy: implicit-reexport
from phasetrace.runs.storage.response_cache import ResponseCache as Cache  # noqa  # TEMP

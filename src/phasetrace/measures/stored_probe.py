"""Reading a probe and storing a copy in the run, so that later commands see the same texts."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from phasetrace.console import log, plural
from phasetrace.data.probes.builtin_texts import BUILTIN
from phasetrace.data.probes.probe_texts import FINEWEB, PAPER_TEXTS, Probe, probe_of
from phasetrace.data.probes.token_probes import probe_of_ids, read_any_probe
from phasetrace.data.records import is_hub_dataset
from phasetrace.errors import InputError, warn
from phasetrace.runs.records import digest
from phasetrace.runs.storage.inputs import Inputs, NotStreamed

Texts = str | os.PathLike[str] | Iterable[Any] | Probe


def source_or_probe(texts: Texts, limit: int | None, column: str | None, window: int = 512) -> str | Probe:
    """Return the name of a file or data set as it is, and read any other texts into a probe of up to `limit`.

    A stream of token ids is cut into texts of `window` tokens. An array may be mapped from a whole corpus, so it gives
    15,000 by default, as a file does.
    """
    if isinstance(texts, str | os.PathLike):
        return os.fspath(texts)
    if isinstance(texts, Probe):
        return texts
    if not column and (
        probe := probe_of_ids(texts, limit or (PAPER_TEXTS if hasattr(texts, "ndim") else None), window)
    ):
        return probe
    if not isinstance(texts, Iterable):
        raise InputError(f"The texts are a list of strings, a file, a folder or a hub data set; not {texts!r:.60}.")
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        raise InputError("Give the texts themselves, such as table['text'], and not the whole table.")
    return probe_of(texts, limit=limit, column=column)


def prepare_probe(
    inputs: Inputs,
    role: str,
    texts: str | Probe | None,
    limit: int | None,
    column: str | None,
    window: int = 512,
    token_dtype: str | None = None,
) -> Probe:
    """Return a measure's probe, and store it in `inputs` under its `role`, such as `probe` or `probe 2`.

    With no `texts`, it is the probe that this role last had in the run, or else FineWeb. `window` and
    `token_dtype` say how to read a stream of token ids.
    """
    role = f"{inputs.measure} {role}"
    last = stored_probe(inputs, role) if texts is None else None
    if last and column in (None, last.column) and (limit or 0) <= len(last.texts):
        log.info("Probe: %s that the run keeps from %s.", plural(len(last.texts[:limit]), "text"), last.source)
        # Stored again, since it may have come from the run of the checkpoints' training.
        _store(inputs, role, last)
        return last.first(limit)
    if isinstance(texts, Probe):
        probe = texts.first(limit)
    elif last:
        probe = _read_source(inputs, last.source, limit or len(last.texts), column or last.column, window, token_dtype)
    else:
        probe = _read_source(
            inputs, FINEWEB if texts is None else texts, limit or PAPER_TEXTS, column, window, token_dtype
        )
    _store(inputs, role, probe)
    where = f", column {probe.column}" if probe.column else ""
    log.info("Probe: %s from %s%s.", plural(len(probe.texts), "text"), probe.source, where)
    return probe


def _read_source(inputs: Inputs, source: str, limit: int, column: str | None, window: int, dtype: str | None) -> Probe:
    request = f"probe {digest([source, limit, column])}"
    # A file is read again, so that a changed row is noticed. A stream or the built-in texts could change without the
    # user's doing, so the stored copy is used.
    probe = None if Path(source).expanduser().exists() else stored_probe(inputs, request)
    if probe and source != BUILTIN and not is_hub_dataset(source):
        warn(f"{source} is gone, so the run's own copy of its texts is used.")
    if not probe and is_hub_dataset(source) and not inputs.may_stream:
        raise NotStreamed
    probe = probe or read_any_probe(source, limit, column, window, dtype)
    _store(inputs, request, probe)
    return probe


def stored_probe(inputs: Inputs, request: str) -> Probe | None:
    """Return the probe that is stored under this name, such as `geometry probe`, if there is one."""
    content, about = inputs.get(request) or (b"", {})
    return Probe.from_jsonl(content, about["source"], about["dropped"], about["column"]) if about else None


def _store(inputs: Inputs, request: str, probe: Probe) -> None:
    inputs.put(request, probe.to_jsonl(), {"source": probe.source, "dropped": probe.dropped, "column": probe.column})

"""The data sets that recipes read: the hub's, unless the user gives their own with --data."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from phasetrace.data.probes.builtin_texts import BUILTIN
from phasetrace.data.probes.probe_texts import FINEWEB
from phasetrace.data.records import is_hub_dataset
from phasetrace.errors import InputError
from phasetrace.settings import refuse_unknown
from phasetrace.tasks.builtin.registry import TRIVIAQA

DEFAULT_SOURCES = {
    "probe": FINEWEB,
    "corpus": FINEWEB,
    "other-probe": "Salesforce/wikitext:wikitext-103-raw-v1:train",
    "sciq": "allenai/sciq::test",
    "triviaqa": TRIVIAQA,
    "gsm8k": "openai/gsm8k:main:test",
    "gsm8k-train": "openai/gsm8k:main:train",
    "math": "DigitalLearningGmbH/MATH-lighteval:default:test",
    "math-train": "DigitalLearningGmbH/MATH-lighteval:default:train",
    "amc23": "math-ai/amc23::test",
    "hh": "Anthropic/hh-rlhf",
    "alpaca": "tatsu-lab/alpaca",
    # These two are not read unless they are given.
    "pile-index": "",
    "pile-tokenizer": "",
}


def resolve_sources(needed: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the source of each needed data set: the one that the user gave, or else the default.

    A missing file is reported now, and not after hours of training.
    """
    refuse_unknown(given, list(DEFAULT_SOURCES), "--data")
    sources = {name: given.get(name, DEFAULT_SOURCES[name]) for name in needed}
    for name, source in sources.items():
        if source and (path := Path(source).expanduser()).exists():
            sources[name] = str(path.resolve())
        elif DEFAULT_SOURCES[name] and source != BUILTIN and not is_hub_dataset(source):
            raise InputError(f"There is no file or folder {source}, which was given for {name}.")
    return sources

"""Giving the same token ids to all checkpoints of a run that share a vocabulary.

For each vocabulary, the first checkpoint that the run met sets how text is encoded. The run remembers each
checkpoint's tokenizer, so that later commands, and workers that share a sweep, all choose alike.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from phasetrace.checkpoints.downloads import Downloads
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import ModelFiles, locate
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.from_files import load_without_weights
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.tokenizer_settings import TokenizerSettings, has_base_model_name
from phasetrace.runs.records import Checkpoint, Weights, digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import edit_manifest, read_entries, read_manifest


@dataclass(frozen=True)
class SharedFormat:
    """How a checkpoint's texts are encoded in a run.

    Attributes:
        format: The tokenizer settings of the run's first checkpoint with the same vocabulary.
        differs: Whether the checkpoint's own tokenizer would give other ids.
        chat: Whether its stage is asked in the chat template. None if only its weights can show that.
    """

    format: TokenizerSettings
    differs: bool
    chat: bool | None = None

    def mark(self, weights: Weights) -> Weights:
        """Give the weights another fingerprint if the format differs, so that results on other ids are not reused."""
        fingerprint = digest([weights.fingerprint, self.format.rules])
        return replace(weights, fingerprint=fingerprint) if self.differs else weights

    def apply(self, lm: LM) -> list[str]:
        """Make the model encode text in this format. Returns notes for the user."""
        lm.shared_context_length, lm.uses_chat_template = self.format.context, self.chat
        if not self.differs:
            return []
        lm.use_tokenizer_settings(self.format)
        return [
            "Its tokenizer has other special tokens or rules than the run's first one with this vocabulary. Plain text "
            "is encoded as by that one, so that both are measured on the same ids."
        ]


def format_for_other_model(lm: LM, formats: Sequence[SharedFormat | None]) -> SharedFormat | None:
    """Return the format for a model that is not among the run's checkpoints, if one of `formats` has its vocabulary."""
    # Models that are given token ids may have no tokenizer.
    if not (any(formats) and lm.has_tokenizer):
        return None
    settings = lm.tokenizer_settings()
    matching = (shared.format for shared in formats if shared and shared.format.vocabulary == settings.vocabulary)
    return next((SharedFormat(format, format.rules != settings.rules) for format in matching), None)


class RunTokenizers:
    """The text formats of a run's checkpoints. `downloads` is None in a dry run, which then reads no tokenizer."""

    def __init__(self, run: Run | None, options: LoadOptions, downloads: Downloads | None) -> None:
        stored = read_manifest(run).get("tokenizers", {}) if run else {}
        self._run, self._options, self._downloads = run, options, downloads
        self._formats: dict[str, Any] = stored.get("formats", {})
        self._by_address: dict[str, str] = stored.get("checkpoints", {})

    def shared_formats(self, located: Mapping[Checkpoint, ModelFiles]) -> dict[Checkpoint, SharedFormat]:
        """Return the format of each of these checkpoints whose tokenizer can be read."""
        self._read_earlier([checkpoint.address for checkpoint in located])
        for checkpoint, files in located.items():
            self._read(checkpoint.address, files)
        formats = {address: TokenizerSettings(**self._formats[key]) for address, key in self._by_address.items()}
        first: dict[str, TokenizerSettings] = {}
        for format in formats.values():
            leading = first.get(format.vocabulary, format)
            first[format.vocabulary] = replace(leading, context=min(leading.context, format.context))
        readable = {checkpoint: formats[checkpoint.address] for checkpoint in located if checkpoint.address in formats}
        stages: dict[str | None, set[bool | None]] = {}
        for checkpoint, format in readable.items():
            stages.setdefault(checkpoint.stage, set()).add(
                False if has_base_model_name(checkpoint.source) else format.chat
            )
        # One base model puts its whole stage in plain text. Failing that, one chat model puts it in the template.
        chat = {stage: False if False in votes else True in votes or None for stage, votes in stages.items()}
        shared = {}
        for checkpoint, format in readable.items():
            leading = first[format.vocabulary]
            shared[checkpoint] = SharedFormat(leading, leading.rules != format.rules, chat[checkpoint.stage])
        return shared

    def save(self, run: Run) -> None:
        """Add the formats that were read to the run's manifest."""
        with edit_manifest(run) as content:
            stored = content.get("tokenizers", {"formats": {}, "checkpoints": {}})
            by_address, formats = stored["checkpoints"] | self._by_address, stored["formats"] | self._formats
            in_use = {key: formats[key] for key in by_address.values()}
            content["tokenizers"] = {"formats": in_use, "checkpoints": by_address}

    def _read_earlier(self, named: Sequence[str]) -> None:
        """Read the formats of checkpoints that a training added to the run. They were measured first, so they lead."""
        earlier = [entry.checkpoint for entry in (read_entries(self._run) if self._run else []) if entry.saved]
        origins = {checkpoint.origin for checkpoint in earlier if checkpoint.address in (*self._by_address, *named)}
        for checkpoint in earlier:
            if checkpoint.origin not in origins and Path(checkpoint.source).is_dir():
                origins.add(checkpoint.origin)
                with suppress(CheckpointError, InputError, OSError):
                    self._read(checkpoint.address, locate(checkpoint, LoadOptions()))

    def _read(self, address: str, files: ModelFiles) -> None:
        small = files.without_weights()
        key = digest({path: file.digest for path, file in small.files.items() if not path.startswith("adapter/")})
        if key not in self._formats and self._downloads and "tokenizer/config.json" in small.files:
            # A checkpoint that cannot be read here fails by name when its turn comes.
            with suppress(CheckpointError, InputError):
                self._formats[key] = asdict(
                    load_without_weights(files, self._options, self._downloads).tokenizer_settings()
                )
        if key in self._formats:
            self._by_address[address] = key
        else:
            self._by_address.pop(address, None)

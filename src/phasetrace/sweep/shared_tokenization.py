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
from phasetrace.models.lm import LM, load_without_weights
from phasetrace.models.tokenization.tokenizer_settings import TextFormat, is_named_base
from phasetrace.runs.records import Checkpoint, Weights, digest
from phasetrace.runs.run import Run, edit_manifest, read_entries, read_manifest


@dataclass(frozen=True)
class SharedFormat:
    """The format that a checkpoint is measured in. `differs` says that its own tokenizer would give other ids.

    `chat` says whether its stage is asked in the chat template, and is None where only its weights can show that.
    """

    format: TextFormat
    differs: bool
    chat: bool | None = None

    def marked(self, weights: Weights) -> Weights:
        """The weights, under another fingerprint if measurements in their own format must not stand in for these."""
        return (
            replace(weights, fingerprint=digest([weights.fingerprint, self.format.rules])) if self.differs else weights
        )

    def apply(self, lm: LM) -> list[str]:
        """Make the model encode text in this format. Returns notes for the user."""
        lm.shared_context_length, lm.uses_chat_template = self.format.context, self.chat
        if not self.differs:
            return []
        lm.follow_format(self.format)
        return [
            "Its tokenizer has other special tokens or rules than the run's first one with this vocabulary. Plain text "
            "is encoded as by that one, so that both are measured on the same ids."
        ]


class Tokenizers:
    """The text formats of a run's checkpoints. `downloads` is None in a dry run, which then reads no tokenizer."""

    def __init__(self, run: Run | None, options: LoadOptions, downloads: Downloads | None) -> None:
        stored = read_manifest(run).get("tokenizers", {}) if run else {}
        self._run, self._options, self._downloads = run, options, downloads
        self._formats: dict[str, Any] = stored.get("formats", {})
        self._by_address: dict[str, str] = stored.get("checkpoints", {})

    def shared_formats(self, located: Mapping[Checkpoint, ModelFiles]) -> dict[Checkpoint, SharedFormat]:
        """For each of these checkpoints whose tokenizer could be read."""
        self._read_earlier([checkpoint.address for checkpoint in located])
        for checkpoint, files in located.items():
            self._read(checkpoint.address, files)
        formats = {address: TextFormat(**self._formats[key]) for address, key in self._by_address.items()}
        first: dict[str, TextFormat] = {}
        for own in formats.values():
            leading = first.get(own.vocabulary, own)
            first[own.vocabulary] = replace(leading, context=min(leading.context, own.context))
        stages: dict[str | None, set[bool | None]] = {}
        for checkpoint in (one for one in located if one.address in formats):
            chat = False if is_named_base(checkpoint.source) else formats[checkpoint.address].chat
            stages.setdefault(checkpoint.stage, set()).add(chat)
        # One checkpoint without a template settles a stage, and else one that is a chat model.
        chats = {stage: False if False in own else True in own or None for stage, own in stages.items()}
        return {
            checkpoint: SharedFormat(
                first[known.vocabulary], first[known.vocabulary].rules != known.rules, chats[checkpoint.stage]
            )
            for checkpoint in located
            if (known := formats.get(checkpoint.address))
        }

    def save(self, run: Run) -> None:
        with edit_manifest(run) as content:
            stored = content.get("tokenizers", {"formats": {}, "checkpoints": {}})
            by_address, formats = stored["checkpoints"] | self._by_address, stored["formats"] | self._formats
            content["tokenizers"] = {
                "formats": {key: formats[key] for key in by_address.values()},
                "checkpoints": by_address,
            }

    def _read_earlier(self, named: Sequence[str]) -> None:
        """A training adds checkpoints to its run without coming here. They were measured first, so they lead."""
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
        if key not in self._formats and self._downloads:
            # A checkpoint that cannot be read here fails by name when its turn comes.
            with suppress(CheckpointError, InputError):
                self._formats[key] = asdict(load_without_weights(files, self._options, self._downloads).text_format())
        if key in self._formats:
            self._by_address[address] = key
        else:
            self._by_address.pop(address, None)

"""Loading, saving and running the tokenizer of an index, which need not be any model's."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from phasetrace.data.formats.text_files import replace_surrogates
from phasetrace.errors import InputError, first_line
from phasetrace.runs.records import digest
from phasetrace.runs.run import Run
from phasetrace.runs.storage.atomic_files import explain_write_errors, write_file
from phasetrace.runs.storage.manifest import is_run
from phasetrace.tokenizer_folders import pretrained_tokenizer

TOKENIZER_FILE = "tokenizer.json"
# transformers imports torch if it can, which costs seconds and a third of a gigabyte of the budget. Whatever fails in
# this other process is tried again in ours.
_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from phasetrace.tokenizer_folders import pretrained_tokenizer
loaded = pretrained_tokenizer(sys.argv[1], sys.argv[2] or None)
sys.stdout.buffer.write(loaded.backend_tokenizer.to_str().encode())
"""
_TRIAL_TEXTS = ("Don't split 12345  e\u0301tés,\n\n\tOK?", " a 1", "1 1 + 0")


class IndexTokenizer:
    """A tokenizer that turns texts into ids as an index holds them.

    It adds no BOS or EOS, and never truncates or pads, whatever the tokenizer's files say. `vocab_size` is its largest
    id plus one, `vocabulary` has each token's text and id, and `added_tokens` the ids of those added to its model.
    """

    def __init__(self, name: str, tokenizer: Any) -> None:
        self.name = name
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._is_fast = isinstance(backend, tokenizers.Tokenizer)
        self._tokenizer: Any = backend if self._is_fast else tokenizer
        if self._is_fast:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = False
            if getattr(backend.model, "dropout", None):
                backend.model.dropout = None
        self.vocabulary = sorted(self._tokenizer.get_vocab().items())
        # Given only a model's config, transformers makes up a tokenizer that has no words.
        added = backend.get_added_tokens_decoder() if self._is_fast else tokenizer.added_tokens_decoder
        self.added_tokens = set(added)
        if len({token for _, token in self.vocabulary} - self.added_tokens) < 2:
            raise InputError("it has no vocabulary")
        self.vocab_size = 1 + max((token for _, token in self.vocabulary), default=0)

    @classmethod
    def load(cls, source: str | os.PathLike[str], original_name: str | None = None) -> "IndexTokenizer":
        """Load from a hub name with an optional `@revision`, a folder, a tokenizer.json, or a training's run.

        A copy that `save` wrote goes by its `original_name`.
        """
        name, path = os.fspath(source), Path(source).expanduser()
        if not path.exists() and (name.endswith(".json") or name.count("/") > 1 or name.startswith((".", "/", "~"))):
            raise InputError(f"There is no tokenizer at {name}.")
        if is_run(path):
            saved = Run.open(path).checkpoints()
            path = Path(saved[-1].source) if saved else path
        try:
            loaded = tokenizers.Tokenizer.from_file(str(path)) if path.is_file() else _load_pretrained(name, path)
            return cls(original_name or name, loaded)
        except Exception as error:
            raise InputError(
                f"The tokenizer {name} cannot be loaded: {first_line(error).rstrip('.')}. "
                "Name a hub repository, a model's folder, a run or a tokenizer.json."
            ) from error

    def save(self, folder: Path) -> None:
        """Write a copy of the tokenizer to a folder."""
        if self._is_fast:
            write_file(folder / TOKENIZER_FILE, self.pipeline().encode())
        else:
            with explain_write_errors(folder):
                self._tokenizer.save_pretrained(folder)

    def pipeline(self) -> str:
        """Return the content of its tokenizer.json, which is `{}` for a tokenizer written in Python."""
        return str(self._tokenizer.to_str()) if self._is_fast else "{}"

    @cached_property
    def digest(self) -> str:
        """A digest of its vocabulary and of how it encodes some trial texts.

        Its file would not do, since versions of the library write one tokenizer in different ways.
        """
        trials: list[Any] = []
        for text in _TRIAL_TEXTS:
            try:
                trials.append(self([text]))
            except InputError:
                trials.append(None)
        return digest([self.vocabulary, trials])

    def __call__(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids. If a batch fails, the error names the text that caused it."""
        try:
            if self._is_fast:
                return [row.ids for row in self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)]
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        except Exception as error:
            if len(texts) > 1:
                return [ids for text in texts for ids in self([text])]
            raise InputError(f"The tokenizer {self.name} cannot encode {texts[0]!r:.60}: {first_line(error)}") from None

    def encode_queries(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the ids that a user's texts have inside the corpus, after checking that they are a list of strings."""
        given: list[Any] = [None] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in given):
            raise InputError("The texts must be a list of strings.")
        # Where the tokenizer puts a space before every text, a continuation's own would make two.
        skip = int(self._doubles_a_space)
        return self([replace_surrogates(text[skip:] if text[:1] == " " and text.strip() else text) for text in given])

    @cached_property
    def _doubles_a_space(self) -> bool:
        """Whether it puts a space before every text, even one that begins with a space, as SentencePiece may."""
        with suppress(InputError):
            alone, spaced, both = self(["a", " a", "a a"])
            return both == alone * 2 and spaced != alone
        return False

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of a sequence of token ids, special ones included."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))


def _load_pretrained(name: str, path: Path) -> Any:
    """Load a tokenizer through transformers, in a subprocess unless transformers is imported already."""
    repo, _, revision = (str(path), "", "") if path.is_dir() else name.partition("@")
    if "transformers" not in sys.modules:
        child = subprocess.run([sys.executable, "-P", "-c", _WITHOUT_TORCH, repo, revision], capture_output=True)
        if child.returncode == 0 and child.stdout.startswith(b"{"):
            return tokenizers.Tokenizer.from_buffer(child.stdout)
    return pretrained_tokenizer(repo, revision or None)

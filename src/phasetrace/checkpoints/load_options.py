"""The options for loading a checkpoint: its device and precision, which files to take, and what may run."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from phasetrace.errors import InputError
from phasetrace.settings import build, parse_size

DTYPES = ("auto", "float32", "tf32", "bfloat16", "float16", "float64")
# In the order in which transformers looks for them.
LAYOUTS = ("safetensors", "safetensors-sharded", "bin", "bin-sharded")


@dataclass(frozen=True)
class Loader:
    """A user's function from a checkpoint's path to a torch module, with a digest of all that decides its result."""

    function: Callable[[str], Any]
    fingerprint: str


@dataclass(frozen=True)
class LoadOptions:
    """The options for loading a checkpoint, which `LM.load`, `trace` and `train` take as keywords.

    Attributes:
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        dtype: One of `DTYPES`.
        tokenizer: A folder or hub name to take the tokenizer from, in place of the checkpoint's.
        base: The model that an adapter applies to, or whose architecture a bare state dict has.
        weights: Which of `LAYOUTS` to load, if the checkpoint has several.
        trust_remote_code: Whether the checkpoint's own Python code may run.
        allow_pickle: Whether to open a pickle that holds more than tensors, which can run code.
        batch_tokens: The most tokens in one forward pass. The default depends on the device.
        memory: The most host memory to use, in bytes or as a size such as `8GB`.
        loader: A function from a checkpoint's path to a torch module, or `file.py:name` for one.
        lm_head: The name of the output head in a loader's module, if it is not found by structure.
        blocks: The name of its list of blocks, likewise.
    """

    device: str = "auto"
    dtype: str = "auto"
    tokenizer: str | None = None
    base: str | None = None
    weights: str | None = None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    batch_tokens: int | None = None
    memory: int | str | None = None
    loader: Any = None
    lm_head: str | None = None
    blocks: str | None = None

    @property
    def weights_dtype(self) -> str:
        """The name of the torch dtype that the weights load in. tf32 only changes how float32 weights multiply."""
        return "float32" if self.dtype in ("auto", "tf32") else self.dtype

    @property
    def memory_bytes(self) -> int | None:
        """The `memory` option in bytes, or None if there is no limit."""
        return None if self.memory is None else parse_size(self.memory)

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise InputError(f"There is no dtype {self.dtype!r}. Choose one of: {', '.join(DTYPES)}.")
        if self.weights not in (None, *LAYOUTS):
            raise InputError(f"There is no weight layout {self.weights!r}. Choose one of: {', '.join(LAYOUTS)}.")
        if self.batch_tokens is not None and self.batch_tokens < 1:
            raise InputError(f"A batch holds at least one token, not {self.batch_tokens}.")
        if not (isinstance(self.loader, Loader | None) or callable(self.loader) or ":" in str(self.loader)):
            raise InputError(f"The loader is a function, or file.py:name as in model.py:load; not {self.loader!r:.60}.")
        if (self.lm_head or self.blocks) and not self.loader:
            raise InputError("--lm-head and --blocks name parts of the module that a --loader returns. Give that too.")
        if self.loader and self.base:
            raise InputError("A --loader builds the model itself, so it takes no --base.")
        if self.memory_bytes is not None and self.memory_bytes < 1:
            raise InputError(f"The memory must be above 0, not {self.memory}.")


def load_options_from(values: Mapping[str, Any]) -> LoadOptions:
    """Check the names and types of the keywords that a user gave for loading models."""
    paths = {name: os.fspath(value) for name, value in values.items() if isinstance(value, os.PathLike)}
    return build(LoadOptions, {**values, **paths}, "Loading")

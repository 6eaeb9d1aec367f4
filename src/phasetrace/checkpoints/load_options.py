"""The options for loading a checkpoint: its device and precision, which files to take, and what may run."""

from dataclasses import dataclass

from phasetrace.errors import InputError
from phasetrace.settings import parse_size

DTYPES = ("auto", "float32", "tf32", "bfloat16", "float16", "float64")
# In the order in which transformers looks for them.
LAYOUTS = ("safetensors", "safetensors-sharded", "bin", "bin-sharded")


@dataclass(frozen=True)
class LoadOptions:
    """The options for loading a checkpoint, which `LM.load`, `trace` and `train` take as keywords.

    Attributes:
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        dtype: One of `DTYPES`.
        tokenizer: A folder or hub name to take the tokenizer from, in place of the checkpoint's.
        base: The model that an adapter applies to, in place of the one that its config names.
        weights: Which of `LAYOUTS` to load, if the checkpoint has several.
        trust_remote_code: Whether the checkpoint's own Python code may run.
        allow_pickle: Whether to open a pickle that holds more than tensors, which can run code.
        batch_tokens: The most tokens in one forward pass. The default depends on the device.
        memory: The most host memory to use, in bytes or as a size such as `8GB`.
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
        if self.memory_bytes is not None and self.memory_bytes < 1:
            raise InputError(f"The memory must be above 0, not {self.memory}.")

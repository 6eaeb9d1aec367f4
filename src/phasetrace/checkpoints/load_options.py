"""How checkpoints are loaded."""

from dataclasses import dataclass

from phasetrace.errors import InputError
from phasetrace.settings import parse_size

DTYPES = ("auto", "float32", "tf32", "bfloat16", "float16", "float64")
# In the order in which transformers looks for them.
LAYOUTS = ("safetensors", "safetensors-sharded", "bin", "bin-sharded")


@dataclass(frozen=True)
class LoadOptions:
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
        """tf32 is a way to multiply float32 weights."""
        return "float32" if self.dtype in ("auto", "tf32") else self.dtype

    @property
    def memory_bytes(self) -> int | None:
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

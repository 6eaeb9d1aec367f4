"""Map a file of token ids into memory: a raw .bin stream, as nanoGPT and Megatron write it, or a .npy array."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from phasetrace.errors import InputError

TOKEN_SUFFIXES = (".bin", ".npy")
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
# llm.c and modded-nanogpt start a file with 256 int32s, of which the first says what type the ids have.
_HEADER_BYTES, _HEADER_DTYPES = 1024, {20240520: "uint16", 20240801: "uint32"}
# No vocabulary has more than this many times 65,536 tokens.
_LARGEST_UPPER_HALF = 7


def read_token_file(path: Path, dtype: str | None) -> NDArray[Any]:
    """Return a file's ids. `dtype` is that of a raw stream, uint16 by default. A .npy file names its own."""
    if dtype not in (None, *TOKEN_DTYPES):
        raise InputError(f"There is no token dtype {dtype!r}. Choose one of: {', '.join(TOKEN_DTYPES)}.")
    with path.open("rb") as stream:
        start = stream.read(6)
    # OLMo's .npy files are raw streams too.
    if start == b"\x93NUMPY":
        try:
            return np.asarray(np.load(path, mmap_mode="r"))
        except ValueError:
            raise InputError(f"{path} is cut short, or is not a plain array (pickles are never opened).") from None
    declared = _HEADER_DTYPES.get(int.from_bytes(start[:4], "little"))
    offset, kind = _HEADER_BYTES if declared else 0, np.dtype(declared or dtype or "uint16").newbyteorder("<")
    size = path.stat().st_size - offset
    if size <= 0 or size % kind.itemsize:
        raise InputError(f"{path} has {size:,} bytes, which is no whole number of {kind.name} ids. See --token-dtype.")
    ids = np.memmap(path, kind, "r", offset)
    # Wider ids that are read in halves are all within the vocabulary, so nothing later would notice.
    lower, upper = ids[0 : 2**16 : 2], ids[1 : 2**16 : 2]
    if (
        not (declared or dtype)
        and len(upper) > 8
        and upper.max() <= _LARGEST_UPPER_HALF
        and upper.mean() < lower.mean() / 4
    ):
        raise InputError(
            f"As uint16, every second id of {path} is nearly 0, so its ids are wider. Give their type with "
            "--token-dtype, such as uint32 or int64."
        )
    return ids

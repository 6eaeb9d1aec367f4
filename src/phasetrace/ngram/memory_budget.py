"""Working out how large a shard and a document may be, for an index that is built within a limit on memory."""

from dataclasses import dataclass

import psutil

from phasetrace.console import byte_size
from phasetrace.errors import InputError
from phasetrace.machine import machine_memory

# The most text that is tokenized at once.
BATCH_BYTES = 2**21
# A tokenizer holds up to this much for each byte of the text that it is working on.
_TOKENIZER_BYTES = 450
_BYTES_FOR_BATCHES = 240 * 10**6
_MIN_BYTES_FOR_SHARDS = 50 * 10**6
_MAX_BYTES_RESERVED = 2**30


@dataclass(frozen=True)
class MemoryBudget:
    """The sizes that a limit on memory allows.

    Attributes:
        total: The limit for the whole process, in bytes.
        max_shard_tokens: The most tokens that can be sorted as one shard.
        shard_tokens: The size of new shards, which is smaller if the user asked for that.
        document_bytes: The size of the longest text that can be tokenized.
    """

    total: int
    max_shard_tokens: int
    shard_tokens: int
    document_bytes: int


def plan_memory(total: int, width: int, shard_tokens: int | None) -> MemoryBudget:
    """Divide `total` bytes of memory for building an index whose tokens are `width` bytes each.

    The total covers what the process already holds, up to a gigabyte: more than that is the caller's own.
    """
    in_use = min(_MAX_BYTES_RESERVED, -(-psutil.Process().memory_info().rss // 2**26) * 2**26)
    if (free := total - in_use - _BYTES_FOR_BATCHES) < _MIN_BYTES_FOR_SHARDS:
        needed = byte_size(in_use + _BYTES_FOR_BATCHES + _MIN_BYTES_FOR_SHARDS)
        raise InputError(
            f"A memory of {byte_size(total)} is too little: with this tokenizer and reader, it takes {needed}."
        )
    if total > (machine := machine_memory()):
        raise InputError(f"A memory of {byte_size(total)} is more than this machine's {byte_size(machine)}. Lower it.")
    # Sorting takes four bytes beside each byte of tokens, and eight once there are 2**31 of those.
    text_bytes = max(min(free // 5, 2**31 - 1), free // 9)
    max_tokens = text_bytes // width
    shard_tokens = min(max_tokens, shard_tokens or max_tokens)
    return MemoryBudget(total, max_tokens, shard_tokens, (free - text_bytes) // _TOKENIZER_BYTES)

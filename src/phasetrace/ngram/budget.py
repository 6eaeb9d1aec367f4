"""How large a shard, and a document, may be within a budget of memory."""

from dataclasses import dataclass

import psutil

from phasetrace.console import byte_size
from phasetrace.errors import InputError
from phasetrace.machine import machine_memory

BATCH_BYTES = 2**21
# A tokenizer holds up to this much for each byte of the text that it is working on.
_TOKENIZER_BYTES = 450
_FOR_BATCHES = 240 * 10**6
_LEAST_FOR_SHARDS = 50 * 10**6
_MOST_RESERVED = 2**30


@dataclass(frozen=True)
class Budget:
    total: int
    most_tokens: int
    shard_tokens: int
    document_bytes: int


def budget_of(total: int, width: int, shard_tokens: int | None) -> Budget:
    """`total` covers what the process already holds, up to a gigabyte: more than that is the caller's own."""
    held = min(_MOST_RESERVED, -(-psutil.Process().memory_info().rss // 2**26) * 2**26)
    if (free := total - held - _FOR_BATCHES) < _LEAST_FOR_SHARDS:
        least = byte_size(held + _FOR_BATCHES + _LEAST_FOR_SHARDS)
        raise InputError(
            f"A memory of {byte_size(total)} is too little: with this tokenizer and reader, it takes {least}."
        )
    if total > (machine := machine_memory()):
        raise InputError(f"A memory of {byte_size(total)} is more than this machine's {byte_size(machine)}. Lower it.")
    # Sorting takes four bytes beside each byte of tokens, and eight once there are 2**31 of those.
    text_bytes = max(min(free // 5, 2**31 - 1), free // 9)
    most = text_bytes // width
    return Budget(total, most, min(most, shard_tokens or most), (free - text_bytes) // _TOKENIZER_BYTES)

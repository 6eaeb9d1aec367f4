"""Short names for checkpoints, for tables and charts."""

import re
from collections import Counter
from collections.abc import Sequence

from phasetrace.runs.records import Checkpoint


def short_names(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """Return by address each checkpoint's short name: the shortest ending that tells it from the others."""
    parts = {checkpoint.address: re.split(r"(?=[/\\@])", checkpoint.address) for checkpoint in checkpoints}
    kept = dict.fromkeys(parts, 1)
    while True:
        names = {address: "".join(parts[address][-count:]).lstrip("/\\@") for address, count in kept.items()}
        uses = Counter(names.values())
        unclear = [address for address in names if uses[names[address]] > 1 and kept[address] < len(parts[address])]
        if not unclear:
            return {address: name or address for address, name in names.items()}
        for address in unclear:
            kept[address] += 1

"""Short names for checkpoints, for tables and charts."""

import re
from collections import Counter
from collections.abc import Sequence

from phasetrace.runs.records import Checkpoint


def short_names(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """By address, the shortest ending of it that tells it from the others."""
    parts = {one.address: re.split(r"(?=[/\\@])", one.address) for one in checkpoints}
    kept = dict.fromkeys(parts, 1)
    while True:
        names = {address: "".join(parts[address][-count:]) for address, count in kept.items()}
        uses = Counter(name.lstrip("/\\@") for name in names.values())
        unclear = [at for at, name in names.items() if uses[name.lstrip("/\\@")] > 1 and kept[at] < len(parts[at])]
        if not unclear:
            return {address: name.lstrip("/\\@") or address for address, name in names.items()}
        for address in unclear:
            kept[address] += 1

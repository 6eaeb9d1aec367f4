"""Divide the arrays of a whole source into the rollouts of each checkpoint."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from phasetrace.ingest.rollouts.problem_index import ProblemIndex
from phasetrace.runs.records import Sample
from phasetrace.runs.storage.rollouts import Rollouts
from phasetrace.stats.pass_at_k import chance_of_agreement


def by_checkpoint(
    arrays: Mapping[str, Any], problems: ProblemIndex, samples: Mapping[int, Sample], shared: Mapping[str, Any]
) -> Iterator[Rollouts]:
    """Yield each checkpoint's rollouts, by training and then by step.

    Args:
        arrays: The arrays of `Rollouts` that have an entry for each rollout.
        problems: The index that numbered their problems.
        samples: The texts that were kept, by their position in the arrays.
        shared: The other fields that all the checkpoints have in common.
    """
    origins, keys = np.asarray(problems.origin_of)[arrays["problem"]], np.asarray(problems.keys)
    counts = np.bincount(origins, minlength=len(problems.origins))
    positions, held = np.split(np.argsort(origins, kind="stable"), np.cumsum(counts)[:-1]), defaultdict(list)
    for position in samples:
        held[origins[position]].append(position)
    first_met = {origin.source: number for origin, number in reversed(problems.origins.items())}
    for origin in sorted(problems.origins, key=lambda origin: (first_met[origin.source], origin.step or 0)):
        if not counts[number := problems.origins[origin]]:
            continue
        values = {name: column[positions[number]] for name, column in arrays.items()}
        numbers = np.unique(values["problem"])
        values["problem"] = np.searchsorted(numbers, values["problem"]).astype(np.int32)
        own = [
            samples[position] | {"rollout": index, "problem": int(values["problem"][index])}
            for position, index in zip(
                held[number], np.searchsorted(positions[number], held[number]).tolist(), strict=True
            )
        ]
        chance = chance_of_agreement((sample["problem"], sample["given"]) for sample in own)
        values |= {
            "files": list(problems.files[number]),
            "names": problems.names and [problems.names[n] for n in numbers],
        }
        yield Rollouts(origin.source, origin.step, chance=chance, keys=keys[numbers], samples=own, **shared, **values)

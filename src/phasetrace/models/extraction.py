"""Features for many texts: batches by length under a token budget, checked against the plain forward pass."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from enum import IntEnum
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from phasetrace.console import log, report_progress
from phasetrace.errors import CheckpointError
from phasetrace.models.forward import Batch, Reader, View, find_blocks
from phasetrace.models.lanes import in_order, lanes_for
from phasetrace.models.memory import is_out_of_memory, release_memory
from phasetrace.models.modes import evaluating
from phasetrace.models.placing import usual_batch_tokens


class Shortcut(IntEnum):
    NONE = 0
    BATCHED = 1
    TRIMMED = 2


def batches_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Indices, longest first. A text starts a new batch where its padding would cost more than a batch's overhead."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        if batches and (len(batches[-1]) + 1) * width <= budget and width - lengths[index] <= budget // 48:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


class Extractor:
    """Remembers, for one model, which shortcut is safe and how large a batch fits."""

    def __init__(self, model: Any, batch_tokens: int | None) -> None:
        self._model = model
        self.blocks = find_blocks(model)
        self.shortcut = Shortcut.TRIMMED
        self.budget = batch_tokens or usual_batch_tokens(model.device)

    def extract(
        self, texts: Sequence[list[int]], chosen: Sequence[int], views: Sequence[View], pooling: str
    ) -> Iterator[tuple[list[int], Batch]]:
        """Batches of the chosen texts' features, each with the indices of its texts, in no fixed order."""
        lengths = [len(text) for text in texts]
        places = batches_by_length([lengths[at] for at in chosen], self.budget)
        batches = [[chosen[place] for place in batch] for batch in places]
        # The longest batch and the most padded one go first, because they are the ones that are checked.
        padded = max(batches, key=lambda batch: lengths[batch[0]] / lengths[batch[-1]])
        batches[1:] = sorted(batches[1:], key=lambda batch: batch is not padded)
        done, total = 0, sum(lengths[at] for at in chosen)
        reader = Reader(self._model, self.blocks, views, pooling)
        with evaluating(self._model), reader, closing(self._checked(reader, texts, batches)) as results:
            for indices, features in zip(batches, results, strict=True):
                _require_finite(features, indices, self._model.dtype)
                done += sum(lengths[at] for at in indices)
                report_progress(done / total)
                yield indices, features

    def _checked(
        self, reader: Reader, texts: Sequence[list[int]], batches: list[list[int]]
    ) -> Generator[Batch, None, None]:
        """Read by the fastest shortcut under which the first two batches' shortest texts are as they are alone."""
        checked = [indices[-1] for indices in batches[:2]]
        while True:
            shortcut = self.shortcut
            jobs = [partial(self._pass, reader, [texts[at]], trim=False) for at in checked]
            jobs += [partial(self._read, reader, [texts[at] for at in indices]) for indices in batches]
            with closing(in_order(jobs, lanes_for(self._model) if shortcut else 1)) as results:
                plain, first = list(islice(results, len(checked))), list(islice(results, len(checked)))
                for at, alone in zip(checked, plain, strict=True):
                    _require_finite(alone, [at], self._model.dtype)
                if shortcut == Shortcut.NONE or all(map(self._agree, first, plain)):
                    yield from chain(first, results)
                    return
            self._fall_back(shortcut)

    def _agree(self, batch: Batch, alone: Batch) -> bool:
        tolerance = 1e-3 if self._model.dtype.itemsize >= 4 else 5e-2
        return all((batch[view][-1] - want).norm() <= tolerance * want.norm() for view, (want,) in alone.items())

    def _fall_back(self, failed: Shortcut) -> None:
        if self.shortcut >= failed:
            log.info("The %s forward pass differs from the plain one here, so it is not used.", failed.name.lower())
            self.shortcut = Shortcut(failed - 1)

    def _read(self, reader: Reader, texts: list[list[int]]) -> Batch:
        size, shortcut = len(texts) * len(texts[0]), self.shortcut
        if len(texts) > 1 and (size > self.budget or shortcut == Shortcut.NONE):
            left, right = (self._read(reader, half) for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :]))
            return {view: left[view] + right[view] for view in left}
        try:
            return self._pass(reader, texts, trim=shortcut == Shortcut.TRIMMED)
        except Exception as error:
            if is_out_of_memory(error):
                self.budget = min(self.budget, size // 2)
                log.info("Out of memory: going on with batches of %d tokens.", self.budget)
            elif shortcut == Shortcut.NONE or isinstance(error, CheckpointError):
                raise
            else:
                self._fall_back(shortcut)
        # Outside the handler, whose traceback holds the failed batch's memory.
        release_memory()
        return self._read(reader, texts)

    def _pass(self, reader: Reader, texts: list[list[int]], *, trim: bool) -> Batch:
        try:
            return reader.read(texts, trim=trim)
        except Exception as error:
            if len(texts) == 1 and is_out_of_memory(error):
                raise CheckpointError(
                    f"Even one text of {len(texts[0])} tokens does not fit in memory. Lower --max-tokens."
                ) from error
            raise


def _require_finite(features: Batch, indices: Sequence[int], dtype: torch.dtype) -> None:
    for rows in features.values():
        if not torch.cat(rows).isfinite().all():
            index = next(index for index, row in zip(indices, rows, strict=True) if not row.isfinite().all())
            mend = "Try --dtype float32." if dtype.itemsize < 4 else "Its weights may have diverged."
            raise CheckpointError(f"Its features hold NaN or infinity, for text {index + 1} among others. {mend}")

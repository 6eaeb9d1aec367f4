"""Features for many texts: batches by length under a token budget, checked against the plain forward pass."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from enum import IntEnum
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from phasetrace.console import log, report_progress
from phasetrace.errors import CheckpointError, first_line
from phasetrace.models.device_memory import is_out_of_memory, release_memory
from phasetrace.models.features.hidden_states import Batch, FeatureSpec, HiddenStateReader, find_blocks
from phasetrace.models.features.parallel_batches import in_order, lanes_for
from phasetrace.models.loading.device_map import usual_batch_tokens
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.modes import evaluating
from phasetrace.models.self_check import USED, SelfChecks, is_exact
from phasetrace.models.tokenization.truncation import end_of


class Shortcut(IntEnum):
    NONE = 0
    BATCHED = 1
    TRIMMED = 2


_NAMES = {Shortcut.BATCHED: "batches of texts", Shortcut.TRIMMED: "a trimmed last block"}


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

    def __init__(self, model: Any, batch_tokens: int | None, checks: SelfChecks) -> None:
        self._model, self._checks, self._long = model, checks, LongInputs(model)
        self.blocks = find_blocks(model)
        self.shortcut = Shortcut.TRIMMED
        self.budget = batch_tokens or usual_batch_tokens(model.device)

    def extract(
        self,
        texts: Sequence[list[int]],
        chosen: Sequence[int],
        views: Sequence[FeatureSpec],
        pooling: str,
        on_device: bool,
    ) -> Iterator[tuple[int, dict[FeatureSpec, Tensor]]]:
        """Each chosen text's index and its features, in no fixed order. They are on the CPU unless `on_device`."""
        lengths = [len(text) for text in texts]
        short = [at for at in chosen if lengths[at] <= self._long.threshold]
        places = batches_by_length([lengths[at] for at in short], self.budget)
        batches = [[short[place] for place in batch] for batch in places]
        # The longest batch and the most padded one go first, because they are the ones that are checked.
        padded = max(batches, key=lambda batch: lengths[batch[0]] / lengths[batch[-1]], default=None)
        batches[1:] = sorted(batches[1:], key=lambda batch: batch is not padded)
        batches += [[at] for at in chosen if lengths[at] > self._long.threshold]
        done, total, waiting = 0, sum(lengths[at] for at in chosen), list[tuple[int, dict[FeatureSpec, Tensor]]]()
        reader = HiddenStateReader(self._model, self.blocks, views, pooling)
        with evaluating(self._model), reader, closing(self._results(reader, texts, batches)) as results:
            for indices, features in zip(batches, results, strict=True):
                # A GPU works on this batch while the caller takes in the one before.
                yield from waiting
                waiting = _by_text(features, texts, indices, pooling, on_device, self._model.dtype)
                done += sum(lengths[at] for at in indices)
                report_progress(done / total)
        yield from waiting

    def _results(
        self, reader: HiddenStateReader, texts: Sequence[list[int]], batches: list[list[int]]
    ) -> Generator[Batch, None, None]:
        if is_exact(self._model):
            yield from self._checked(reader, texts, batches)
            return
        with self._checks.exactly():
            list(self._checked(reader, texts, [list(dict.fromkeys([one[0], one[-1]])) for one in batches[:2]]))
        jobs = [partial(self._read, reader, [texts[at] for at in indices]) for indices in batches]
        yield from in_order(jobs, lanes_for(self._model) if self.shortcut else 1)

    def _checked(
        self, reader: HiddenStateReader, texts: Sequence[list[int]], batches: list[list[int]]
    ) -> Generator[Batch, None, None]:
        """Read by the fastest shortcut under which the first two batches' shortest texts are as they are alone."""
        checked = [indices[-1] for indices in batches[:2]]
        while True:
            shortcut = self.shortcut
            jobs = [partial(self._pass, reader, [texts[at]], trim=False) for at in checked]
            jobs += [partial(self._read, reader, [texts[at] for at in indices]) for indices in batches]
            with closing(in_order(jobs, lanes_for(self._model) if shortcut else 1)) as results:
                plain, first = list(islice(results, len(checked))), list(islice(results, len(checked)))
                differences = torch.stack(list(map(_difference, first, plain)))
                if shortcut != self.shortcut:
                    continue
                if not differences.isfinite().all():
                    for at, alone in zip(checked, plain, strict=True):
                        _require_finite([(at, alone)], self._model.dtype)
                if shortcut == Shortcut.NONE or self._checks.judge(
                    _NAMES[shortcut], float(differences.max()), long=True
                ):
                    self._checks.outcomes |= {name: USED for one, name in _NAMES.items() if one <= shortcut}
                    yield from chain(first, results)
                    return
            self.shortcut = Shortcut(shortcut - 1)

    def _read(self, reader: HiddenStateReader, texts: list[list[int]]) -> Batch:
        size, shortcut = len(texts) * len(texts[0]), self.shortcut
        if len(texts) > 1 and (size > self.budget or shortcut == Shortcut.NONE):
            left, right = (self._read(reader, half) for half in (texts[: len(texts) // 2], texts[len(texts) // 2 :]))
            return {view: torch.cat([left[view], right[view]]) for view in left}
        try:
            return self._pass(reader, texts, trim=shortcut == Shortcut.TRIMMED)
        except Exception as error:
            if is_out_of_memory(error):
                self.budget = min(self.budget, size // 2)
                log.info("Out of memory: going on with batches of %d tokens.", self.budget)
            elif shortcut == Shortcut.NONE or isinstance(error, CheckpointError):
                raise
            elif self.shortcut == shortcut:
                self._checks.note(_NAMES[shortcut], f"it fails with {type(error).__name__}: {first_line(error)[:100]}")
                self.shortcut = Shortcut(shortcut - 1)
        # Outside the handler, whose traceback holds the failed batch's memory.
        release_memory()
        return self._read(reader, texts)

    def _pass(self, reader: HiddenStateReader, texts: list[list[int]], *, trim: bool) -> Batch:
        def read(own: list[list[int]]) -> Batch:
            self._long.forget()
            return reader.read(own, trim=trim)

        try:
            found = read(texts)
            # The beginning of a long text is not what it would be by itself.
            for cut in {view.cut for view in found if view.cut and len(texts[0]) > self._long.threshold}:
                alone = read([text[: end_of(text, cut)] for text in texts])
                found |= {view: rows for view, rows in alone.items() if view.cut == cut}
            return found
        except Exception as error:
            if len(texts) == 1 and is_out_of_memory(error):
                raise CheckpointError(
                    f"Even one text of {len(texts[0])} tokens does not fit in memory. Lower --max-tokens."
                ) from error
            raise


def _difference(batch: Batch, alone: Batch) -> Tensor:
    """Of the batch's last text from that text alone, relative to its size, under the view where that is largest."""
    parts = [(batch[view][-len(want) :] - want).norm() / want.norm().clamp(min=1e-30) for view, want in alone.items()]
    return torch.stack(parts).max()


def _by_text(
    features: Batch, texts: Sequence[list[int]], indices: list[int], pooling: str, on_device: bool, dtype: torch.dtype
) -> list[tuple[int, dict[FeatureSpec, Tensor]]]:
    """This waits for the device, once."""
    if not on_device and not next(iter(features.values())).is_cpu:
        parts = (
            torch.cat([one.flatten() for one in features.values()])
            .cpu()
            .split([one.numel() for one in features.values()])
        )
        features = {view: part.view(one.shape) for (view, one), part in zip(features.items(), parts, strict=True)}
    rows = {
        view: one.split([end_of(texts[at], view.cut) for at in indices]) if pooling == "tokens" else one.unbind()
        for view, one in features.items()
    }
    found = [(at, {view: own[place] for view, own in rows.items()}) for place, at in enumerate(indices)]
    if not torch.stack([one.isfinite().all() for one in features.values()]).all():
        _require_finite(found, dtype)
    return found


def _require_finite(found: Sequence[tuple[int, dict[FeatureSpec, Tensor]]], dtype: torch.dtype) -> None:
    for index, features in found:
        if not all(one.isfinite().all() for one in features.values()):
            mend = "Try --dtype float32." if dtype.itemsize < 4 else "Its weights may have diverged."
            raise CheckpointError(f"Its features hold NaN or infinity, for text {index + 1} among others. {mend}")

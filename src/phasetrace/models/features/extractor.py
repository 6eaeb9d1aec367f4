"""Extract the features of many texts, in batches of similar length that are checked against the plain forward pass."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from enum import IntEnum
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from phasetrace.console import log, report_progress
from phasetrace.errors import CheckpointError
from phasetrace.models.device_memory import is_out_of_memory, release_memory
from phasetrace.models.features.hidden_states import Features, FeatureSpec, HiddenStateReader, find_blocks
from phasetrace.models.features.parallel_batches import batches_at_once, run_in_order
from phasetrace.models.loading.device_map import usual_batch_tokens
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.self_check import USED, SelfChecks, is_exact
from phasetrace.models.temporary_modes import eval_mode
from phasetrace.models.tokenization.truncation import length_under

# The token ids of each text.
Texts = Sequence[list[int]]


class Shortcut(IntEnum):
    """How texts are read, from slowest to fastest: one at a time, in batches, or in batches with a trimmed block."""

    NONE = 0
    BATCHED = 1
    TRIMMED = 2


_NAMES = {Shortcut.BATCHED: "batches of texts", Shortcut.TRIMMED: "a trimmed last block"}


def batches_by_length(lengths: dict[int, int], budget: int) -> list[list[int]]:
    """Group texts, given as index: length, into batches of at most `budget` padded tokens, longest first.

    A text also starts a new batch where its padding would cost more than a batch's overhead.
    """
    batches: list[list[int]] = []
    for index in sorted(lengths, key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        if batches and (len(batches[-1]) + 1) * width <= budget and width - lengths[index] <= budget // 48:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


class Extractor:
    """Extracts features from one model.

    Attributes:
        blocks: The model's transformer blocks, if they were found.
        shortcut: The fastest way of reading that has not failed a self-check.
        budget: The most tokens in a batch, padding included. It is lowered when memory runs out.
    """

    def __init__(self, model: Any, batch_tokens: int | None, checks: SelfChecks, long_inputs: LongInputs) -> None:
        self._model, self._checks, self._long_inputs = model, checks, long_inputs
        self.blocks = find_blocks(model)
        self.shortcut = Shortcut.TRIMMED
        self.budget = batch_tokens or usual_batch_tokens(model.device)

    def extract(
        self, texts: Texts, chosen: Sequence[int], specs: Sequence[FeatureSpec], pooling: str, on_device: bool
    ) -> Iterator[tuple[int, Features]]:
        """Yield the index and features of each `chosen` text, in no fixed order, on the CPU unless `on_device`."""
        short = {index: len(texts[index]) for index in chosen if len(texts[index]) <= self._long_inputs.threshold}
        batches = batches_by_length(short, self.budget)
        # The longest batch and the most padded one go first, because they are the ones that are checked.
        most_padded = max(batches, key=lambda batch: short[batch[0]] / short[batch[-1]], default=None)
        batches[1:] = sorted(batches[1:], key=lambda batch: batch is not most_padded)
        batches += [[index] for index in chosen if index not in short]
        done, total, previous = 0, sum(len(texts[index]) for index in chosen), dict[int, Features]()
        reader = HiddenStateReader(self._model, self.blocks, specs, pooling)
        with eval_mode(self._model), reader.hooked(), closing(self._read_all(reader, texts, batches)) as results:
            for batch, features in zip(batches, results, strict=True):
                # A GPU works on this batch while the caller takes in the one before.
                yield from previous.items()
                previous = self._split_by_text(features if on_device else _to_cpu(features), texts, batch, pooling)
                done += sum(len(texts[index]) for index in batch)
                report_progress(done / total)
        yield from previous.items()

    def _read_all(self, reader: HiddenStateReader, texts: Texts, batches: list[list[int]]) -> Generator[Features]:
        """Yield each batch's features. Below full precision, the self-check needs passes of its own, in float32."""
        if is_exact(self._model):
            yield from self._read_checked(reader, texts, batches)
            return
        first_and_last = [list(dict.fromkeys([batch[0], batch[-1]])) for batch in batches[:2]]
        with self._checks.full_precision():
            list(self._read_checked(reader, texts, first_and_last))
        jobs = [partial(self._read_batch, reader, [texts[index] for index in batch]) for batch in batches]
        yield from run_in_order(jobs, batches_at_once(self._model) if self.shortcut else 1)

    def _read_checked(self, reader: HiddenStateReader, texts: Texts, batches: list[list[int]]) -> Generator[Features]:
        """Yield each batch's features, by the fastest shortcut that passes the self-check.

        The check compares the shortest text of each of the first two batches with that text read alone.
        """
        checked = [batch[-1] for batch in batches[:2]]
        while True:
            shortcut = self.shortcut
            jobs = [partial(self._forward, reader, [texts[index]], trim=False) for index in checked]
            jobs += [partial(self._read_batch, reader, [texts[index] for index in batch]) for batch in batches]
            with closing(run_in_order(jobs, batches_at_once(self._model) if shortcut else 1)) as results:
                alone, batched = list(islice(results, len(checked))), list(islice(results, len(checked)))
                difference = torch.stack(list(map(_relative_difference, batched, alone))).max()
                if shortcut != self.shortcut:
                    continue
                if not difference.isfinite():
                    self._require_finite(dict(zip(checked, alone, strict=True)))
                if not shortcut or self._checks.check_difference(_NAMES[shortcut], float(difference), long=True):
                    self._checks.outcomes |= {name: USED for level, name in _NAMES.items() if level <= shortcut}
                    yield from chain(batched, results)
                    return
            self.shortcut = Shortcut(shortcut - 1)

    def _read_batch(self, reader: HiddenStateReader, texts: Texts) -> Features:
        """Read one batch. It is halved if memory runs out, and read by a slower shortcut after any other error."""
        size, shortcut = len(texts) * len(texts[0]), self.shortcut
        if len(texts) > 1 and (size > self.budget or shortcut == Shortcut.NONE):
            middle = len(texts) // 2
            left, right = self._read_batch(reader, texts[:middle]), self._read_batch(reader, texts[middle:])
            return {spec: torch.cat([left[spec], right[spec]]) for spec in left}
        try:
            return self._forward(reader, texts, trim=shortcut == Shortcut.TRIMMED)
        except Exception as error:
            if is_out_of_memory(error):
                self.budget = min(self.budget, size // 2)
                log.info("Out of memory: going on with batches of %d tokens.", self.budget)
            elif shortcut == Shortcut.NONE or isinstance(error, CheckpointError):
                raise
            elif self.shortcut == shortcut:
                self._checks.record_error(_NAMES[shortcut], error)
                self.shortcut = Shortcut(shortcut - 1)
        # Outside the handler, whose traceback holds the failed batch's memory.
        release_memory()
        return self._read_batch(reader, texts)

    def _forward(self, reader: HiddenStateReader, texts: Texts, *, trim: bool) -> Features:
        try:
            self._long_inputs.reset_rope()
            features = reader.read(texts, trim=trim)
            # Past the threshold, the beginning of a text is not what it would be by itself, so it is read again.
            for cut in {spec.cut for spec in features if spec.cut and len(texts[0]) > self._long_inputs.threshold}:
                self._long_inputs.reset_rope()
                beginnings = reader.read([text[: length_under(text, cut)] for text in texts], trim=trim)
                features |= {spec: rows for spec, rows in beginnings.items() if spec.cut == cut}
            return features
        except Exception as error:
            if len(texts) == 1 and is_out_of_memory(error):
                raise CheckpointError(
                    f"Even one text of {len(texts[0])} tokens does not fit in memory. Lower --max-tokens."
                ) from error
            raise

    def _split_by_text(self, features: Features, texts: Texts, batch: list[int], pooling: str) -> dict[int, Features]:
        """Split a batch's features into those of each text, and check that they are finite."""
        by_text: dict[int, Features] = {index: {} for index in batch}
        for spec, rows in features.items():
            sizes = [length_under(texts[index], spec.cut) for index in batch]
            for index, part in zip(batch, rows.split(sizes) if pooling == "tokens" else rows.unbind(), strict=True):
                by_text[index][spec] = part
        # One test for the whole batch, since each one waits for the GPU.
        if not torch.stack([rows.isfinite().all() for rows in features.values()]).all():
            self._require_finite(by_text)
        return by_text

    def _require_finite(self, by_text: dict[int, Features]) -> None:
        for index, features in by_text.items():
            if not all(rows.isfinite().all() for rows in features.values()):
                advice = "Try --dtype float32." if self._model.dtype.itemsize < 4 else "Its weights may have diverged."
                raise CheckpointError(f"Its features hold NaN or infinity, for text {index + 1} among others. {advice}")


def _relative_difference(batch: Features, alone: Features) -> Tensor:
    """Return how far a batch's last text is from that text read alone, under the spec where that is largest."""
    errors = [(batch[spec][-len(rows) :] - rows).norm() / rows.norm().clamp(min=1e-30) for spec, rows in alone.items()]
    return torch.stack(errors).max()


def _to_cpu(features: Features) -> Features:
    """Copy features to the CPU in one piece, so as to wait for the GPU only once."""
    if next(iter(features.values())).is_cpu:
        return features
    joined = torch.cat([rows.flatten() for rows in features.values()]).cpu()
    parts = joined.split([rows.numel() for rows in features.values()])
    return {spec: part.view(rows.shape) for (spec, rows), part in zip(features.items(), parts, strict=True)}

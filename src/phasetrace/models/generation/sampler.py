"""Sampling from the model's own distribution at a temperature. Nothing comes from a generation config."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phasetrace.console import log, report_progress
from phasetrace.data.seeding import uniforms
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, PhasetraceError
from phasetrace.models.activation_edits import HeadInputs
from phasetrace.models.attention_masks import without_looking
from phasetrace.models.device_memory import is_out_of_memory, release_memory, sent_to
from phasetrace.models.generation.cpu_decoding import CpuSteps
from phasetrace.models.generation.decoders import Caching, Decoder, Preallocated, Recomputing, Refilling
from phasetrace.models.generation.kv_cache_size import CacheRoom
from phasetrace.models.generation.step_replay import Replaying, can_replay
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.modes import evaluating
from phasetrace.models.precision import cast_once
from phasetrace.models.scoring.lm_head import log_softmax
from phasetrace.models.self_check import SelfChecks, trial_ids
from phasetrace.models.tokenization.detokenizer import Detokenizer

_SHORT_PROMPT = 16
# On a CPU, larger temporaries leave the cache and are paged in anew at every step.
_LOGITS_IN_CACHE = 2**18


class Completion(str):
    """A sampled text. `ids` and `logprobs` include the EOS or stop string that ended it; `finished` says if one did.

    `length` counts its tokens but an EOS, and `reasoning_length` those of them that are reasoning. `opening` is the
    tag with which the prompt opened that reasoning, if it did. `entropy` sums that of the distributions drawn from.
    """

    ids: list[int]
    logprobs: list[float]
    entropy: float = 0.0
    finished: bool = False
    length: int = 0
    reasoning_length: int = 0
    opening: str = ""

    def _without(self, prefix: str) -> "Completion":
        vars(shorter := Completion(self.removeprefix(prefix))).update(vars(self))
        return shorter


@dataclass
class Request:
    """One completion. Its random numbers depend on `key` alone, and so not on the batch that it is drawn in."""

    prompt: list[int]
    limit: int
    key: int
    edit: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0


@dataclass(frozen=True)
class Rules:
    """Temperature 0 is greedy, and then the log-probabilities are those at temperature 1.

    With `heads`, each request's logits are those that its own one makes of the head's input.
    """

    temperature: float
    stop_ids: Sequence[int]
    detokenizer: Detokenizer
    heads: Sequence[Callable[[Tensor], Tensor]] = ()


class Sampling(Protocol):
    def completions(self, requests: Sequence[Request], rules: Rules) -> list[Completion]: ...


class Sampler:
    """Remembers, for one model, which cache is safe and how many tokens of it fit."""

    def __init__(self, model: Any, checks: SelfChecks, memory: int | None = None) -> None:
        self._model, self._checks, self._cpu_steps = model, checks, CpuSteps(model)
        self._vocabulary, self._long = len(model.get_input_embeddings().weight), LongInputs(model)
        self._room = CacheRoom(model, memory)
        # The longest prompt beside which padding has been found harmless.
        self._padding_checked = 0

    def completions(self, requests: Sequence[Request], rules: Rules) -> list[Completion]:
        processes = process_group()
        own = [requests[at] for at in processes.own_slice([len(one.prompt) + one.limit for one in requests])]

        def drawn() -> list[Completion]:
            self._fill(own, rules)
            return [_completion_of(one, rules) for one in own]

        return [one for part in processes.on_every_process("sampling", drawn) for one in part]

    def _fill(self, requests: Sequence[Request], rules: Rules) -> None:
        waiting = sorted(requests, key=lambda one: -len(one.prompt))
        with torch.inference_mode(), evaluating(self._model), ExitStack() as casting:
            while waiting:
                longest, limit = len(waiting[0].prompt), max(one.limit for one in waiting)
                batch = waiting[:1]
                try:
                    # The checks need the weights as they are.
                    if len(waiting) == len(requests):
                        casting.close()
                        self._check_padding(waiting[0].prompt, waiting[-1].prompt)
                        casting.enter_context(cast_once(self._model))
                    batch = waiting[: self._room.rows(longest, limit)]
                    if longest + limit > self._long.threshold:
                        batch = [one for one in batch if len(one.prompt) == longest]
                    self._long.forget()
                    _decode(self._decoder_for(rules), batch, rules, self._cpu_steps)
                    del waiting[: len(batch)]
                    report_progress(1 - len(waiting) / len(requests))
                    continue
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    if len(batch) == 1:
                        size = longest + limit
                        raise PhasetraceError(f"Even one text of {size:,} tokens does not fit in memory.") from error
                self._room.most_tokens = len(batch) * (longest + limit) // 2
                log.info("Out of memory: sampling %d at a time.", len(batch) // 2)
                release_memory()

    def _decoder_for(self, rules: Rules) -> Decoder:
        decoder = self.decoder(self._model)
        if self._long.switch and self.decoder is not Recomputing:
            decoder = Refilling(decoder, self._long.switch, self._model.device)
        return HeadInputs(self._model, decoder) if rules.heads else decoder

    def _trial(self, kind: Callable[[Any], Decoder], prompts: list[list[int]], steps: Sequence[list[int]]) -> Tensor:
        """The log-probabilities after the prompts, and after each step, which goes on with the rows that it lists."""
        decoder, device = kind(self._model), self._model.device
        self._long.forget()
        logits = [decoder.prefill(prompts, len(steps) + 1)]
        for rows in steps:
            decoder.select(np.array(rows))
            logits.append(decoder.step(sent_to(device, trial_ids(self._vocabulary, [len(rows)])[0])))
        return log_softmax(torch.cat(logits), 1)

    @cached_property
    def decoder(self) -> Callable[[Any], Decoder]:
        """The fastest one that gives the plain forward pass's logits through padding, copying and dropping."""
        trial = partial(self._trial, prompts=trial_ids(self._vocabulary, [2, 5]), steps=[[0, 0, 1], [2, 1]])
        fastest = Replaying if can_replay(self._model) else Preallocated
        with self._checks.exactly():
            plain = trial(Recomputing)
            for kind, name in ((fastest, "a preallocated cache"), (Caching, "its own cache")):
                if self._checks.agrees(name, partial(trial, kind), plain):
                    return kind
        return Recomputing

    def _check_padding(self, longest: list[int], shortest: list[int]) -> None:
        """On real prompts, whenever they have doubled in length: a model may change beyond what the first trial saw."""
        is_new = max(_SHORT_PROMPT, 2 * self._padding_checked) <= len(longest) <= self._long.threshold
        if self.decoder is not Recomputing and is_new and len(shortest) < len(longest):
            with self._checks.exactly():
                alone = self._trial(Recomputing, [shortest], [])
                padded = partial(self._trial, self.decoder, [longest, shortest], [])
                if not self._checks.agrees("padded prompts", lambda: padded()[1:], alone, long=True):
                    self._long.threshold = self._padding_checked
            self._padding_checked = len(longest)


def _completion_of(request: Request, rules: Rules) -> Completion:
    ids, reader = request.ids[:-1] if request.ids[-1] in rules.stop_ids else request.ids, rules.detokenizer
    text, opening = reader.text(request.prompt, ids), reader.opening(request.prompt)
    one = Completion(text[: (end := reader.stops.start_in(text, opening))])
    one.ids, one.logprobs, one.entropy, one.length = request.ids, request.logprobs, request.entropy, len(ids)
    one.finished = end is not None or len(ids) < len(request.ids)
    one.opening, one.reasoning_length = opening, reader.reasoning_length(request.prompt, ids, one)
    return one


def _decode(decoder: Decoder, requests: Sequence[Request], rules: Rules, steps: CpuSteps) -> None:
    distinct = {prompt: at for at, prompt in enumerate(dict.fromkeys(tuple(one.prompt) for one in requests))}
    limits = np.array([one.limit for one in requests])
    keys = np.array([one.key for one in requests], np.uint64)
    ids, logprobs = (np.zeros((len(requests), limits.max()), kind) for kind in (np.int64, np.float64))
    lengths, entropies = np.zeros(len(requests), np.int64), np.zeros(len(requests))
    logits = decoder.prefill([list(prompt) for prompt in distinct], limits.max())
    stops, edits = np.array(rules.stop_ids, np.int64), np.array([one.edit for one in requests])
    active, sources = np.arange(len(requests)), np.array([distinct[tuple(one.prompt)] for one in requests])
    logits = logits[sent_to(logits.device, sources)]
    chances = uniforms(keys[:, None], np.arange(limits.max()))
    with steps.tuned(len(requests)), without_looking(logits.device):
        for position in range(limits.max()):
            logits = _through_heads(logits, edits[active], rules.heads) if rules.heads else logits
            tokens, logprobs[active, position], entropy = _drawn(logits, rules.temperature, chances[active, position])
            ids[active, position], lengths[active] = tokens, position + 1
            entropies[active] += entropy
            going = (tokens[:, None] != stops).all(axis=1) & (limits[active] > position + 1)
            if rules.detokenizer.stops.strings:
                has_stopped = rules.detokenizer.has_stopped
                going &= [not has_stopped(requests[row].prompt, ids[row, : position + 1]) for row in active.tolist()]
            if not going.any():
                break
            if position == 0 or not going.all():
                rows = _compacted(going)
                decoder.select(rows if position else sources[rows])
                active, tokens = active[rows], tokens[rows]
            logits = decoder.step(sent_to(logits.device, tokens))
    for at, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        request.ids, request.logprobs = ids[at, :length].tolist(), logprobs[at, :length].tolist()
        request.entropy = float(entropies[at])


def _through_heads(states: Tensor, edits: NDArray[Any], heads: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
    order = np.argsort(edits, kind="stable")
    parts = states[sent_to(states.device, order)].split(np.bincount(edits, minlength=len(heads)).tolist())
    logits = torch.cat([head(part) for head, part in zip(heads, parts, strict=True)])
    return logits[sent_to(logits.device, np.argsort(order))]


def _drawn(logits: Tensor, temperature: float, chances: NDArray[np.float64]) -> tuple[NDArray[Any], ...]:
    """Each row's token, its log-probability, and the row's entropy. This waits for the device, once."""
    size = max(1, _LOGITS_IN_CACHE // logits.shape[1])
    if logits.is_cpu and len(logits) > size:
        parts = [
            _drawn(logits[at : at + size], temperature, chances[at : at + size]) for at in range(0, len(logits), size)
        ]
        return tuple(map(np.concatenate, zip(*parts, strict=True)))
    logprobs = log_softmax(logits, temperature or 1)
    probabilities = logprobs.exp()
    entropy = -(probabilities * logprobs.clamp(min=-1e4)).sum(dim=1, keepdim=True)
    if temperature:
        # In float64, or the many rare tokens of a large vocabulary would be rounded away.
        totals = (probabilities.cpu() if logits.is_mps else probabilities).cumsum(dim=1, dtype=torch.float64)
        targets = sent_to(totals.device, chances)[:, None] * totals[:, -1:]
        tokens = torch.searchsorted(totals, targets, right=True).clamp_(max=totals.shape[1] - 1).to(logits.device)
    else:
        tokens = logits.argmax(dim=1, keepdim=True)
    # float32 holds every id below 16 million exactly.
    found = torch.cat([tokens.to(entropy.dtype), logprobs.gather(1, tokens), entropy], dim=1).cpu().numpy()
    if not np.isfinite(found[:, 2]).all():
        raise CheckpointError("Its logits hold NaN or infinity. Its weights may have diverged, or its dtype overflow.")
    return found[:, 0].astype(np.int64), found[:, 1], found[:, 2]


def _compacted(going: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The rows that go on. The last ones fill the holes, so that the rest of the cache stays where it is."""
    rows = np.arange(going.sum())
    rows[~going[: len(rows)]] = np.flatnonzero(going[len(rows) :]) + len(rows)
    return rows

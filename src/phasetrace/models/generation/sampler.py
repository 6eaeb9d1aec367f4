"""Sample completions from a model's own distribution at a temperature. Nothing comes from a generation config."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from phasetrace.console import log, report_progress
from phasetrace.data.seeded_random import uniforms
from phasetrace.distributed import process_group
from phasetrace.errors import CheckpointError, PhasetraceError
from phasetrace.models.activation_edits import Edit
from phasetrace.models.device_memory import is_out_of_memory, release_memory, to_device
from phasetrace.models.generation import decoders
from phasetrace.models.generation.cpu_decoding import tuned_for_cpu
from phasetrace.models.generation.decoders import Decoder, NoCacheDecoder
from phasetrace.models.generation.kv_cache_size import KVCacheBudget
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.precision import precast_weights
from phasetrace.models.private_apis import without_mask_syncs
from phasetrace.models.scoring.lm_head import NON_FINITE_LOGITS, Head, log_softmax
from phasetrace.models.self_check import SelfChecks, trial_ids
from phasetrace.models.temporary_modes import eval_mode
from phasetrace.models.tokenization.detokenizer import Detokenizer

# The decoder's own self-check covers the padding of prompts shorter than this.
_SHORT_PROMPT = 16
# On a CPU, larger temporaries leave the processor's cache and are paged in anew at every step.
_CHUNK_LOGITS_ON_CPU = 2**18


class Completion(str):
    """A sampled text, with how it was sampled.

    Attributes:
        ids: The sampled tokens, including the EOS or stop string that ended it.
        logprobs: The log-probability of each of those tokens, at the temperature of sampling.
        entropy: The summed entropies of the distributions that those tokens were drawn from.
        finished: Whether an EOS or a stop string ended it, and not the limit on its length.
        length: Its number of tokens, without an EOS.
        reasoning_length: How many of those tokens are reasoning.
        opening: The tag, such as "<think>", with which the prompt opened that reasoning, if it did.
    """

    ids: list[int]
    logprobs: list[float]
    entropy: float = 0.0
    finished: bool = False
    length: int = 0
    reasoning_length: int = 0
    opening: str = ""

    def without_prefix(self, prefix: str) -> "Completion":
        """Return the completion with a prefix removed from its text, and the same attributes."""
        vars(shorter := Completion(self.removeprefix(prefix))).update(vars(self))
        return shorter


@dataclass(frozen=True)
class SampleRequest:
    """A request for one completion.

    Attributes:
        prompt: The prompt's token ids.
        limit: The most tokens to sample.
        key: The seed of its random numbers. They depend on nothing else, such as the batch that it is sampled in.
        edit: Which of `SamplingParams.edits` applies to it.
    """

    prompt: list[int]
    limit: int
    key: int
    edit: int = 0


@dataclass(frozen=True)
class SamplingParams:
    """The settings that a list of requests shares.

    Attributes:
        temperature: 0 is greedy, and then the log-probabilities are those at temperature 1.
        stop_ids: The tokens that end a completion.
        detokenizer: Decodes the tokens, and knows the stop strings.
        edits: Edits of the output head's input, where None changes nothing.
        head: The model's separate output head. It is needed only for edits.
    """

    temperature: float
    stop_ids: Sequence[int]
    detokenizer: Detokenizer
    edits: Sequence[Edit | None] = (None,)
    head: Head | None = None


class SamplingBackend(Protocol):
    """What samples for an `LM`: a `Sampler` in this process, or a server."""

    def completions(self, requests: Sequence[SampleRequest], params: SamplingParams) -> list[Completion]:
        """Return one completion for each request, in order."""


class Sampler:
    """Samples from one model in this process. It remembers which KV cache is safe, and how many tokens of it fit."""

    def __init__(self, model: Any, memory: int | None, checks: SelfChecks, long_inputs: LongInputs) -> None:
        self._model, self._checks, self._long_inputs = model, checks, long_inputs
        self._vocabulary = len(model.get_input_embeddings().weight)
        self.cache_budget = KVCacheBudget(model, memory)
        # Rows that may grow longer than this share a batch only if their prompts are of one length.
        self._max_padded_length = long_inputs.threshold
        self._longest_checked_prompt = 0

    def completions(self, requests: Sequence[SampleRequest], params: SamplingParams) -> list[Completion]:
        """Return one completion for each request, in order. The work is split over the process group."""
        processes, costs = process_group(), [len(request.prompt) + request.limit for request in requests]
        share = [requests[index] for index in processes.local_slice(costs)]
        by_rank = processes.on_every_process("sampling", lambda: self._sample(share, params))
        return [completion for completions in by_rank for completion in completions]

    @cached_property
    def decoder(self) -> Callable[[Any], Decoder]:
        """The fastest class of decoder that matches the plain forward pass as rows are padded, copied and dropped."""
        trial = partial(self._trial, prompts=trial_ids(self._vocabulary, [2, 5]), steps=[[0, 0, 1], [2, 1]])
        kinds = {decoders.PreallocatedDecoder: "a preallocated cache", decoders.ModelCacheDecoder: "its own cache"}
        with self._checks.full_precision():
            expected = trial(NoCacheDecoder)
            for kind, name in kinds.items():
                if self._checks.check(name, partial(trial, kind), expected):
                    return kind
        return NoCacheDecoder

    def _sample(self, requests: Sequence[SampleRequest], params: SamplingParams) -> list[Completion]:
        """Sample in batches, longest prompts first. A batch that runs out of memory is halved."""
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        waiting, completions = [requests[index] for index in order], list[Completion]()
        with torch.inference_mode(), eval_mode(self._model), ExitStack() as cast_weights:
            while waiting:
                longest, limit = len(waiting[0].prompt), max(request.limit for request in waiting)
                batch = waiting[:1]
                try:
                    if not completions:
                        # The self-checks need the weights as they are.
                        cast_weights.close()
                        self._check_padding(waiting[0].prompt, waiting[-1].prompt)
                        cast_weights.enter_context(precast_weights(self._model))
                    batch = waiting[: self.cache_budget.rows(longest, limit)]
                    if longest + limit > self._max_padded_length:
                        batch = [request for request in batch if len(request.prompt) == longest]
                    completions += _decode(self._new_decoder(params), batch, params, self._model)
                    del waiting[: len(batch)]
                    report_progress(len(completions) / len(requests))
                    continue
                except Exception as error:
                    if not is_out_of_memory(error):
                        raise
                    if len(batch) == 1:
                        raise PhasetraceError(
                            f"Even one text of {longest + limit:,} tokens does not fit in memory. Sample fewer tokens."
                        ) from error
                self.cache_budget.max_tokens = len(batch) * (longest + limit) // 2
                log.info("Out of memory: sampling %d at a time.", len(batch) // 2)
                release_memory()
        return [completions[position] for position in np.argsort(order)]

    def _new_decoder(self, params: SamplingParams) -> Decoder:
        decoder = self.decoder(self._model)
        self._long_inputs.reset_rope()
        if self._long_inputs.rope_switch and self.decoder is not NoCacheDecoder:
            decoder = decoders.LongRopeDecoder(decoder, self._long_inputs.rope_switch, self._model.device)
        return decoders.HeadInputDecoder(self._model, decoder) if any(params.edits) else decoder

    def _trial(self, kind: Callable[[Any], Decoder], prompts: list[list[int]], steps: Sequence[list[int]]) -> Tensor:
        """Return the log-probabilities after the prefill, and after each step, which keeps the rows that it lists."""
        decoder = kind(self._model)
        self._long_inputs.reset_rope()
        logits = [decoder.prefill(prompts, len(steps) + 1)]
        for rows in steps:
            decoder.select(np.array(rows))
            logits.append(decoder.step(to_device(self._model.device, trial_ids(self._vocabulary, [len(rows)])[0])))
        return log_softmax(torch.cat(logits), 1)

    def _check_padding(self, longest: list[int], shortest: list[int]) -> None:
        """Check on real prompts that padding changes nothing, whenever prompts have doubled in length.

        A model may compute differently for long inputs, though its config does not say so.
        """
        is_due = max(_SHORT_PROMPT, 2 * self._longest_checked_prompt) <= len(longest) <= self._max_padded_length
        if self.decoder is not NoCacheDecoder and is_due and len(shortest) < len(longest):
            with self._checks.full_precision():
                alone = self._trial(NoCacheDecoder, [shortest], [])
                padded = partial(self._trial, self.decoder, [longest, shortest], [])
                if not self._checks.check("padded prompts", lambda: padded()[1:], alone, long=True):
                    self._max_padded_length = self._longest_checked_prompt
            self._longest_checked_prompt = len(longest)


def _decode(decoder: Decoder, batch: Sequence[SampleRequest], params: SamplingParams, model: Any) -> list[Completion]:
    """Sample one batch to its end: one prefill for each distinct prompt, and then a step for each token."""
    prompts = {prompt: row for row, prompt in enumerate(dict.fromkeys(tuple(request.prompt) for request in batch))}
    prefill_rows = np.array([prompts[tuple(request.prompt)] for request in batch])
    limits, edits = np.array([request.limit for request in batch]), np.array([request.edit for request in batch])
    draws = uniforms(np.array([request.key for request in batch], np.uint64)[:, None], np.arange(limits.max()))
    ids, logprobs = np.zeros(draws.shape, np.int64), np.zeros(draws.shape)
    lengths, entropies = np.zeros(len(batch), np.int64), np.zeros(len(batch))
    active, stop_ids = np.arange(len(batch)), np.array(params.stop_ids, np.int64)
    logits = decoder.prefill([list(prompt) for prompt in prompts], limits.max())
    logits = logits[to_device(logits.device, prefill_rows)]
    with tuned_for_cpu(model, len(batch)), without_mask_syncs(logits.device):
        for step in range(limits.max()):
            logits = _edited_logits(logits, edits[active], params) if any(params.edits) else logits
            tokens, logprobs[active, step], entropy = _draw_tokens(logits, params.temperature, draws[active, step])
            ids[active, step], lengths[active] = tokens, step + 1
            entropies[active] += entropy
            unfinished = (tokens[:, None] != stop_ids).all(axis=1) & (limits[active] > step + 1)
            if params.detokenizer.stops.strings:
                has_stopped = params.detokenizer.has_stopped
                unfinished &= [not has_stopped(batch[row].prompt, ids[row, : step + 1]) for row in active.tolist()]
            if not unfinished.any():
                break
            if step == 0 or not unfinished.all():
                rows = _compact_rows(unfinished)
                decoder.select(rows if step else prefill_rows[rows])
                active, tokens = active[rows], tokens[rows]
            logits = decoder.step(to_device(logits.device, tokens))
    return [
        _completion(batch[row].prompt, ids[row, :end].tolist(), logprobs[row, :end].tolist(), entropies[row], params)
        for row, end in enumerate(lengths)
    ]


def _completion(
    prompt: list[int], ids: list[int], logprobs: list[float], entropy: float, params: SamplingParams
) -> Completion:
    text_ids, detokenizer = ids[:-1] if ids[-1] in params.stop_ids else ids, params.detokenizer
    text, opening = detokenizer.text(prompt, text_ids), detokenizer.opening(prompt)
    completion = Completion(text[: (stop := detokenizer.stops.find_in(text, opening))])
    completion.ids, completion.logprobs, completion.entropy = ids, logprobs, float(entropy)
    completion.length, completion.finished = len(text_ids), stop is not None or len(text_ids) < len(ids)
    completion.reasoning_length = detokenizer.reasoning_length(prompt, text_ids, completion)
    completion.opening = opening
    return completion


def _edited_logits(states: Tensor, edit_of_row: NDArray[Any], params: SamplingParams) -> Tensor:
    """Return each row's logits from the output head's input, after that row's own edit."""
    assert params.head is not None
    order, counts = np.argsort(edit_of_row, kind="stable"), np.bincount(edit_of_row, minlength=len(params.edits))
    groups = zip(params.edits, states[to_device(states.device, order)].split(counts.tolist()), strict=True)
    logits = torch.cat([params.head(edit(rows) if edit else rows) for edit, rows in groups])
    return logits[to_device(logits.device, np.argsort(order))]


def _draw_tokens(logits: Tensor, temperature: float, draws: NDArray[np.float64]) -> tuple[NDArray[Any], ...]:
    """Return each row's token, that token's log-probability and the row's entropy. This waits for the GPU only once.

    `draws` holds a uniform random number for each row. It picks the token from the cumulative distribution.
    """
    size = max(1, _CHUNK_LOGITS_ON_CPU // logits.shape[1])
    if logits.is_cpu and len(logits) > size:
        chunks = [slice(start, start + size) for start in range(0, len(logits), size)]
        results = [_draw_tokens(logits[chunk], temperature, draws[chunk]) for chunk in chunks]
        return tuple(map(np.concatenate, zip(*results, strict=True)))
    logprobs = log_softmax(logits, temperature or 1)
    probabilities = logprobs.exp()
    entropy = -(probabilities * logprobs.clamp(min=-1e4)).sum(dim=1, keepdim=True)
    if temperature:
        # In float64, or the many rare tokens of a large vocabulary would be rounded away.
        totals = (probabilities.cpu() if logits.is_mps else probabilities).cumsum(dim=1, dtype=torch.float64)
        targets = to_device(totals.device, draws)[:, None] * totals[:, -1:]
        tokens = torch.searchsorted(totals, targets, right=True).clamp_(max=totals.shape[1] - 1).to(logits.device)
    else:
        tokens = logits.argmax(dim=1, keepdim=True)
    # float32 holds every id below 16 million exactly.
    table = torch.cat([tokens.to(entropy.dtype), logprobs.gather(1, tokens), entropy], dim=1).cpu().numpy()
    if not np.isfinite(table[:, 2]).all():
        raise CheckpointError(NON_FINITE_LOGITS)
    return table[:, 0].astype(np.int64), table[:, 1], table[:, 2]


def _compact_rows(unfinished: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the unfinished rows. The last ones fill the gaps, so that the rest of the KV cache need not move."""
    rows = np.arange(unfinished.sum())
    rows[~unfinished[: len(rows)]] = np.flatnonzero(unfinished[len(rows) :]) + len(rows)
    return rows

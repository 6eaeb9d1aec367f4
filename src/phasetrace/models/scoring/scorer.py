"""The log-probabilities of given tokens, with gradients or without. Training and measuring both go through here."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from phasetrace.console import log, report_progress
from phasetrace.distributed import SINGLE_PROCESS, ProcessGroup, process_group
from phasetrace.errors import PhasetraceError
from phasetrace.models.context_length import context_length
from phasetrace.models.device_memory import is_out_of_memory, release_memory, sent_to
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.modes import evaluating
from phasetrace.models.scoring import lm_head
from phasetrace.models.scoring.prefix_sharing import Limits, Pass, plan_passes
from phasetrace.models.self_check import SelfChecks, trial_ids
from phasetrace.models.tokenization.tokens import Tokens

T = TypeVar("T")

_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")


class Scorer:
    """Remembers, for one model, which shortcuts are safe and how large a pass fits."""

    def __init__(self, model: Any, batch_tokens: int | None, checks: SelfChecks) -> None:
        self._model, self._checks, self._long = model, checks, LongInputs(model)
        self._vocabulary, self._width = model.get_input_embeddings().weight.shape
        config = model.config.get_text_config()
        size = self._width * (getattr(config, "num_hidden_layers", None) or 1)
        on_cpu = model.device.type == "cpu"
        self.budget = batch_tokens or (min(4096, max(512, 2**24 // size)) if on_cpu else 8192)
        self._overhead = max(24, int(2.5e6 / (size * self._width))) if on_cpu else 1024
        # A mask of our own replaces the model's, and with it any window on attention.
        windows = [size for name in _WINDOWS if isinstance(size := getattr(config, name, None), int) and size > 0]
        # Some eager attention also keeps a causal mask of its own, as long as the context.
        if getattr(config, "_attn_implementation", None) == "eager":
            windows.append(context_length(config) or 1024)
        self._longest_shared_row = min([*windows, 8192, self._long.threshold])

    def passes(
        self,
        sequences: Sequence[Tokens],
        together: int = 1,
        most: int | None = None,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> list[Pass]:
        shared_row = self._longest_shared_row * self._shortcuts[1]
        limits = Limits(self.budget, self._overhead, shared_row, self._width, self._long.threshold)
        return plan_passes(sequences, limits, together, most, processes)

    def states_and_logprobs(self, one: Pass, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """The states are the head's inputs if `logits_of` is not None, and otherwise logits."""
        states, targets, logits_of = self._states(one, self.logits_of)
        return states, lm_head.target_logprobs(logits_of, states, targets, temperature, self._vocabulary)

    def states(self, one: Pass) -> Tensor:
        return self._states(one, self.logits_of)[0]

    @property
    def logits_of(self) -> Callable[[Tensor], Tensor] | None:
        return self._shortcuts[0]

    def score(
        self,
        sequences: Sequence[Tokens],
        temperature: float = 1.0,
        together: int = 1,
        most: int | None = None,
        edits: Sequence[Callable[[Tensor], Tensor] | None] = (None,),
    ) -> list[Tensor]:
        """All scored tokens in order, with dropout off and no gradients, under each edit of the head's input.

        The rest of the model runs once for all the edits.
        """
        processes = process_group()

        def attempt() -> list[Tensor]:
            passes, found = self.passes(sequences, together, most, processes), []
            for at, one in enumerate(passes, 1):
                states, targets, logits_of = self._states(one, self.logits_of)
                inputs = (states if edit is None else edit(states) for edit in edits)
                found.append(
                    [lm_head.target_logprobs(logits_of, own, targets, temperature, self._vocabulary) for own in inputs]
                )
                report_progress(at / len(passes))
            return [in_token_order(passes, values).cpu() for values in zip(*found, strict=True)]

        with torch.no_grad(), evaluating(self._model):
            parts = filter(None, processes.on_every_process("scoring", lambda: self.fitting(attempt, sequences)))
        return [torch.cat(values).to(self._model.device) for values in zip(*parts, strict=True)]

    def fitting(self, attempt: Callable[[], T], sequences: Sequence[Tokens]) -> T:
        """Try again with passes half as large for as long as memory runs out."""
        while True:
            try:
                return attempt()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                longest = max(len(one.ids) for one in sequences)
                if self.budget < longest:
                    raise PhasetraceError(
                        f"Even one sequence of {longest:,} tokens does not fit in memory. Shorten the sequences, or "
                        "train with activation_checkpointing or LoRA."
                    ) from error
            self.budget = min(self.budget, longest * len(sequences)) // 2
            log.info("Out of memory: going on with passes of %d tokens.", self.budget)
            release_memory()

    def _logprobs(self, one: Pass, temperature: float, logits_of: Callable[[Tensor], Tensor] | None) -> Tensor:
        states, targets, logits_of = self._states(one, logits_of)
        return lm_head.target_logprobs(logits_of, states, targets, temperature, self._vocabulary)

    def _states(
        self, one: Pass, logits_of: Callable[[Tensor], Tensor] | None
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """For each scored token, the state that predicts it and its id; and the way from states to logits."""
        embeddings = self._model.get_input_embeddings().weight

        tensor = partial(sent_to, embeddings.device)

        def forward(**inputs: Tensor) -> Tensor:
            self._long.forget()
            return (
                lm_head.head_input(self._model, **inputs)
                if logits_of
                else self._model(**inputs, use_cache=False).logits
            )

        inputs = {"input_ids": tensor(one.padded("ids", 0))}
        if one.branches:
            mask = torch.zeros(len(one.rows), 1, one.width, one.width, dtype=embeddings.dtype, device=embeddings.device)
            # Half of the type's range, so that adding a score to it, or autocast, gives no infinity.
            lowest = max(torch.finfo(embeddings.dtype).min / 2, -1e30)
            inputs["attention_mask"] = mask.masked_fill_(~tensor(one.visible())[:, None], lowest)
            inputs["position_ids"] = tensor(one.padded("positions", 0))
        if self.runs_apart(one):
            each = [forward(input_ids=tensor([row.ids]))[0] for row in one.rows]
            states = torch.nn.utils.rnn.pad_sequence(each, batch_first=True)
        else:
            states = forward(**inputs)
        chosen = states.flatten(0, 1).index_select(0, tensor(one.nodes))
        return chosen, tensor(one.targets), logits_of or (lambda logits: logits)

    def runs_apart(self, one: Pass) -> bool:
        """Whether a pass holds a pair so long that each side needs a forward call of its own."""
        return one.width > self._long.threshold and len({len(row.ids) for row in one.rows}) > 1

    @cached_property
    def _shortcuts(self) -> tuple[Callable[[Tensor], Tensor] | None, bool]:
        """The detached head, and whether rows may branch: each only if it gives what the plain forward pass gives."""
        stem, *branches = trial_ids(self._vocabulary, [2, 3, 2])
        trial = [Tokens(stem + branch, range(1, 2 + len(branch))) for branch in branches]
        apart, shared = (plan_passes(trial, Limits(64, 64, size, 2**20)) for size in (0, 64))

        def read(passes: list[Pass], logits_of: Callable[[Tensor], Tensor] | None) -> Tensor:
            return in_token_order(passes, [self._logprobs(one, 1.0, logits_of) for one in passes])

        checks, attention = self._checks, getattr(self._model.config, "_attn_implementation", None)
        with checks.exactly():
            plain = read(apart, None)
            detached = cache(lambda: lm_head.detached_head(self._model))
            logits_of = (
                detached() if checks.agrees("logits in chunks", lambda: read(apart, detached()), plain) else None
            )
            if "flash" in str(attention):
                return logits_of, checks.note("shared prompts", f"{attention} takes no mask")
            return logits_of, checks.agrees("shared prompts", lambda: read(shared, logits_of), plain)


def in_token_order(passes: Sequence[Pass], values: Sequence[Tensor]) -> Tensor:
    """The passes' tokens are a run of the batch's, with no gap."""
    joined = torch.cat(list(values))
    places = torch.cat([torch.as_tensor(one.places) for one in passes])
    return torch.empty_like(joined).index_copy_(0, sent_to(joined.device, places - places.min()), joined)

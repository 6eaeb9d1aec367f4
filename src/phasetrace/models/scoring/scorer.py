"""Compute the log-probabilities of given tokens, with or without gradients. Training and measuring both use this."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from phasetrace.console import log, report_progress
from phasetrace.distributed import SINGLE_PROCESS, ProcessGroup, process_group
from phasetrace.errors import PhasetraceError
from phasetrace.models.activation_edits import Edit
from phasetrace.models.context_length import context_length
from phasetrace.models.device_memory import is_out_of_memory, release_memory, to_device
from phasetrace.models.long_inputs import LongInputs
from phasetrace.models.private_apis import attention_implementation
from phasetrace.models.scoring import prefix_sharing
from phasetrace.models.scoring.lm_head import Head, head_input, separate_head, target_logprobs
from phasetrace.models.scoring.prefix_sharing import ForwardPass, PassLimits, PrefixTree, pad_rows, plan_passes
from phasetrace.models.self_check import SelfChecks, trial_ids
from phasetrace.models.temporary_modes import eval_mode
from phasetrace.models.tokenization.tokens import Tokens

T = TypeVar("T")

_ATTENTION_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size")


class Scorer:
    """Scores token sequences with one model. It remembers which shortcuts are safe, and how many tokens fit a pass."""

    def __init__(self, model: Any, batch_tokens: int | None, checks: SelfChecks, long_inputs: LongInputs) -> None:
        self._model, self._checks, self._long_inputs = model, checks, long_inputs
        self._vocabulary, self._width = model.get_input_embeddings().weight.shape
        config = model.config.get_text_config()
        size = self._width * (getattr(config, "num_hidden_layers", None) or 1)
        on_cpu = model.device.type == "cpu"
        self.budget = batch_tokens or (min(4096, max(512, 2**24 // size)) if on_cpu else 8192)
        self._overhead = max(24, int(2.5e6 / (size * self._width))) if on_cpu else 1024
        # The mask of a row with branches replaces the model's own, and with it any window on attention.
        declared = [getattr(config, name, None) for name in _ATTENTION_WINDOWS]
        windows = [window for window in declared if isinstance(window, int) and window > 0]
        # Some eager attention also keeps a causal mask of its own, as long as the context.
        if attention_implementation(config) == "eager":
            windows.append(context_length(config) or 1024)
        self._longest_shared_row = min([*windows, 8192, long_inputs.threshold])

    @cached_property
    def head(self) -> Head | None:
        """The function from the output head's input to logits, or None if this model's head cannot run by itself."""
        with self._checks.full_precision():
            find_head, expected = cache(lambda: separate_head(self._model)), self._trial(None)
            passes = self._checks.check("logits in chunks", lambda: self._trial(find_head()), expected)
            return find_head() if passes else None

    def check_shortcuts(self) -> tuple[bool, bool]:
        """Run the self-checks now. Return whether the head runs by itself, and whether rows may share prefixes."""
        return self.head is not None, self._shares_prompts

    def forget_head(self) -> None:
        """Find and check the head again at its next use, since a model may learn to change its logits after it."""
        vars(self).pop("head", None)

    def score(
        self,
        sequences: Sequence[Tokens],
        temperature: float = 1.0,
        together: int = 1,
        max_groups: int | None = None,
        edits: Sequence[Edit | None] = (None,),
    ) -> list[Tensor]:
        """Return the log-probabilities of all scored tokens in order, once for each edit of the output head's input.

        Dropout and gradients are off, and the rest of the model runs once for all the edits. The work is split over the
        process group. `together` and `max_groups` are as in `plan_passes`.
        """
        processes = process_group()

        def score_share() -> list[Tensor]:
            passes, by_pass = self.passes(sequences, together, max_groups, processes), []
            for done, forward_pass in enumerate(passes, 1):
                states = self.states(forward_pass)
                edited = (states if edit is None else edit(states) for edit in edits)
                by_pass.append([self._logprobs(forward_pass, self.head, inputs, temperature) for inputs in edited])
                report_progress(done / len(passes))
            return [in_token_order(passes, values).cpu() for values in zip(*by_pass, strict=True)]

        with torch.no_grad(), eval_mode(self._model):
            shares = processes.on_every_process("scoring", lambda: self.retry_on_oom(score_share, sequences))
        return [torch.cat(values).to(self._model.device) for values in zip(*filter(None, shares), strict=True)]

    def passes(
        self,
        sequences: Sequence[Tokens],
        together: int = 1,
        max_groups: int | None = None,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> list[ForwardPass]:
        """Plan this process's forward passes for the sequences, within this model's limits. See `plan_passes`."""
        shared_row = self._longest_shared_row if self._shares_prompts else 0
        limits = PassLimits(self.budget, self._overhead, shared_row, self._width, self._long_inputs.threshold)
        return plan_passes(sequences, limits, together, max_groups, processes)

    def states(self, forward_pass: ForwardPass) -> Tensor:
        """Run a pass, and return a row for each scored token: the head's input, or the logits if `head` is None."""
        return self._states(forward_pass, self.head)

    def states_and_logprobs(self, forward_pass: ForwardPass, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Run a pass, and return its `states` together with each scored token's log-probability."""
        states = self.states(forward_pass)
        return states, self._logprobs(forward_pass, self.head, states, temperature)

    def needs_separate_forwards(self, forward_pass: ForwardPass) -> bool:
        """Return whether a pass has unequal rows so long that padding would change them. Each must then run alone."""
        return forward_pass.width > self._long_inputs.threshold and len({len(row.ids) for row in forward_pass.rows}) > 1

    def retry_on_oom(self, work: Callable[[], T], sequences: Sequence[Tokens]) -> T:
        """Call `work`, which scores these sequences, and call it again with passes half as large if memory runs out."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                longest = max(len(sequence.ids) for sequence in sequences)
                if self.budget < longest:
                    raise PhasetraceError(
                        f"Even one sequence of {longest:,} tokens does not fit in memory. Shorten the sequences, or "
                        "train with activation_checkpointing or LoRA."
                    ) from error
            self.budget = min(self.budget, longest * len(sequences)) // 2
            log.info("Out of memory: going on with passes of %d tokens.", self.budget)
            release_memory()

    def _logprobs(self, forward_pass: ForwardPass, head: Head | None, states: Tensor, temperature: float) -> Tensor:
        targets = to_device(states.device, forward_pass.targets)
        return target_logprobs(head, states, targets, temperature, self._vocabulary)

    def _states(self, forward_pass: ForwardPass, head: Head | None) -> Tensor:
        if self.needs_separate_forwards(forward_pass):
            rows = [self._forward([row], head)[0] for row in forward_pass.rows]
            states = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        else:
            states = self._forward(forward_pass.rows, head)
        return states.flatten(0, 1).index_select(0, to_device(states.device, forward_pass.nodes))

    def _forward(self, rows: list[PrefixTree], head: Head | None) -> Tensor:
        """Return the head's input at every position of the padded rows, or with no `head` the logits."""
        embeddings = self._model.get_input_embeddings().weight
        inputs = {"input_ids": to_device(embeddings.device, pad_rows([row.ids for row in rows]))}
        if any(row.has_branches for row in rows):
            hidden = ~to_device(embeddings.device, prefix_sharing.tree_attention_mask(rows))[:, None]
            # Half of the type's range, so that adding a score to it, or autocast, gives no infinity.
            lowest = max(torch.finfo(embeddings.dtype).min / 2, -1e30)
            inputs["attention_mask"] = torch.zeros_like(hidden, dtype=embeddings.dtype).masked_fill_(hidden, lowest)
            inputs["position_ids"] = to_device(embeddings.device, pad_rows([row.positions for row in rows]))
        self._long_inputs.reset_rope()
        return head_input(self._model, **inputs) if head else self._model(**inputs, use_cache=False).logits

    @cached_property
    def _shares_prompts(self) -> bool:
        """Whether rows may share prefixes, which they do only if that passes its self-check."""
        head, attention = self.head, attention_implementation(self._model.config)
        if "flash" in attention:
            return self._checks.record("shared prompts", f"{attention} takes no mask")
        with self._checks.full_precision():
            return self._checks.check("shared prompts", lambda: self._trial(head, shared_row=64), self._trial(None))

    def _trial(self, head: Head | None, shared_row: int = 0) -> Tensor:
        """Return the log-probabilities of two short sequences with one prefix."""
        stem, *branches = trial_ids(self._vocabulary, [2, 3, 2])
        trial = [Tokens(stem + branch, range(1, 2 + len(branch))) for branch in branches]
        passes = plan_passes(trial, PassLimits(64, 64, shared_row, 2**20))
        return in_token_order(passes, [self._logprobs(part, head, self._states(part, head), 1) for part in passes])


def in_token_order(passes: Sequence[ForwardPass], values: Sequence[Tensor]) -> Tensor:
    """Join each pass's values, one for each scored token, in the batch's order. The passes must leave no gap in it."""
    joined = torch.cat(list(values))
    indices = torch.cat([torch.as_tensor(forward_pass.places) for forward_pass in passes])
    return torch.empty_like(joined).index_copy_(0, to_device(joined.device, indices - indices.min()), joined)

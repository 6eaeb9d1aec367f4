"""From a batch to an update: accumulation, mixed precision, clipping and AdamW."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from phasetrace.errors import InputError, PhasetraceError
from phasetrace.models.forward import find_blocks
from phasetrace.models.layouts import Pass
from phasetrace.models.lm import LM, scorer_of
from phasetrace.models.modes import own_random_state, recomputing
from phasetrace.models.scoring import in_token_order
from phasetrace.training.objective import Batch
from phasetrace.training.options import Options
from phasetrace.training.rank_penalty import Pull
from phasetrace.training.reference import trainable


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


class Updater:
    def __init__(self, lm: LM, options: Options) -> None:
        self._scorer, self._options, self._device = scorer_of(lm), options, lm.model.device
        self._blocks = list(find_blocks(lm.model) or []) if options.activation_checkpointing else []
        if options.activation_checkpointing and not self._blocks:
            raise InputError("This model's list of blocks was not found, so activation_checkpointing cannot be used.")
        if options.rank_penalty and self._scorer.logits_of is None:
            raise InputError("This model's output head cannot be run apart from it, so rank_penalty cannot be used.")
        self.weights = trainable(lm.model)
        matrices, others = ([one for one in self.weights.values() if (one.ndim > 1) == kind] for kind in (True, False))
        self.optimizer = torch.optim.AdamW(
            [{"params": matrices, "weight_decay": options.weight_decay}, {"params": others, "weight_decay": 0.0}],
            betas=(float(options.adam_betas[0]), float(options.adam_betas[1])),
            fused=True,
        )
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=options.precision == "float16")

    @contextmanager
    def in_precision(self) -> Iterator[None]:
        half = self._options.precision in ("bfloat16", "float16")
        dtype = getattr(torch, self._options.precision or "") if half else None
        # Autocast would otherwise keep its half copy of a weight after the reference has been swapped in or out.
        with torch.autocast(self._device.type, dtype, enabled=half, cache_enabled=False):
            yield

    def accumulate(self, batch: Batch) -> float:
        """Leave the gradient of the batch's loss in the weights, and return that loss."""

        def attempt() -> tuple[Tensor, Tensor]:
            self.optimizer.zero_grad()
            passes = self._scorer.passes(batch.sequences, batch.together, self._options.micro_batch_size)
            losses, seen, penalty = [], [], self._options.rank_penalty
            pull = Pull(penalty, self._preview(passes)) if penalty and len(passes) > 1 else None
            for one in passes:
                with self.in_precision(), recomputing(self._blocks):
                    states, logprobs = self._scorer.states_and_logprobs(one, batch.temperature)
                loss, pull = batch.loss(logprobs, one), pull or (Pull(penalty, [states]) if penalty else None)
                self.scaler.scale(loss + pull(states) if pull else loss).backward()
                batch.stats |= {"batch_rankme": pull.rankme, "rank_penalty": pull.value} if pull else {}
                losses.append(loss.detach())
                seen.append(logprobs.detach())
            return torch.stack(losses).sum(), in_token_order(passes, seen)

        loss, logprobs = self._scorer.fitting(attempt, batch.sequences)
        batch.review(logprobs)
        return float(loss)

    def _preview(self, passes: Sequence[Pass]) -> list[Tensor]:
        """The states of all passes, under the very dropout that they are about to get."""
        with torch.no_grad(), self.in_precision(), own_random_state(self._device):
            return [self._scorer.states(one) for one in passes]

    def update(self, batch: Batch, rate: float) -> dict[str, float]:
        loss = self.accumulate(batch)
        self.scaler.unscale_(self.optimizer)
        limit = self._options.max_grad_norm or math.inf
        norm = float(torch.nn.utils.clip_grad_norm_(self.weights.values(), limit, foreach=self._device.type != "mps"))
        # Under float16 an overflow is how the scaler finds its scale, and it skips that update itself.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            raise PhasetraceError("The loss or its gradient is not finite. Branch with a lower learning_rate.")
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": loss, "grad_norm": norm}

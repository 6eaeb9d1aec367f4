"""From a batch to an update: accumulation, mixed precision, clipping and AdamW."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from phasetrace.errors import InputError, PhasetraceError
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.lm import LM
from phasetrace.models.modes import own_random_state
from phasetrace.models.scoring.prefix_sharing import Pass
from phasetrace.models.scoring.scorer import in_token_order
from phasetrace.training.data_parallel import parallel_for
from phasetrace.training.objectives.base import Batch
from phasetrace.training.objectives.rank_penalty import Pull
from phasetrace.training.options import Options


def default_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


@contextmanager
def explaining_memory() -> Iterator[None]:
    """For what smaller passes cannot mend."""
    try:
        yield
    except Exception as error:
        if isinstance(error, PhasetraceError) or not is_out_of_memory(error):
            raise
        raise PhasetraceError(
            "The training does not fit in memory. Each trainable weight takes 16 bytes with its gradient and AdamW's "
            'moments, and 20 with a reference. Train with LoRA, or shard it with distributed="fsdp".'
        ) from error


class Updater:
    def __init__(self, lm: LM, options: Options) -> None:
        self._scorer, self._options, self._device = lm.scorer, options, lm.model.device
        if options.rank_penalty and self._scorer.logits_of is None:
            raise InputError("This model's output head cannot be run apart from it, so rank_penalty cannot be used.")
        self.parallel = parallel_for(lm, options.distributed, options.activation_checkpointing)
        self.weights = self.parallel.weights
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
        processes, penalty = self.parallel.team, self._options.rank_penalty
        # The scaler starts at its first use, which a process with no sequences would miss.
        self.scaler.scale(torch.zeros((), device=self._device))
        # Its gradient needs the covariance of the whole batch, before any backward pass.
        shared = Pull(penalty, self._states_of_all(batch)) if penalty and processes.world_size > 1 else None

        def attempt() -> tuple[float, Tensor | None]:
            self.optimizer.zero_grad()
            passes, losses, seen = self._passes(batch), [], []
            pull = shared or (Pull(penalty, self._preview(passes)) if penalty and len(passes) > 1 else None)
            idle = self.parallel.idle_passes(len(passes))
            for one in passes:
                with self.in_precision():
                    states, logprobs = self.parallel.forward(one, batch.temperature)
                loss, pull = batch.loss(logprobs, one), pull or (Pull(penalty, [states]) if penalty else None)
                # Each loss is already a part of the whole batch's, and torch takes the mean over processes.
                self.scaler.scale(processes.world_size * (loss + pull(states) if pull else loss)).backward()
                losses.append(loss.detach())
                seen.append(logprobs.detach())
            for one in idle:
                with self.in_precision():
                    logprobs = self.parallel.forward(one, 1.0)[1]
                self.scaler.scale(0 * logprobs.sum()).backward()
            batch.stats |= {"batch_rankme": pull.rankme, "rank_penalty": pull.value} if pull else {}
            return (float(torch.stack(losses).sum()), in_token_order(passes, seen).cpu()) if passes else (0.0, None)

        losses, parts = zip(*self.parallel.each(attempt, batch.sequences), strict=True)
        self.parallel.average_gradients()
        batch.review(torch.cat([part for part in parts if part is not None]).to(self._device))
        return float(sum(losses))

    def _passes(self, batch: Batch) -> list[Pass]:
        return self._scorer.passes(batch.sequences, batch.together, self._options.micro_batch_size, self.parallel.team)

    def _states_of_all(self, batch: Batch) -> list[Tensor]:
        def own() -> list[Tensor]:
            return [states.cpu() for states in self._preview(self._passes(batch))]

        with self.parallel.whole():
            parts = self.parallel.team.on_every_process("states", lambda: self._scorer.fitting(own, batch.sequences))
        return [states.to(self._device) for part in parts for states in part]

    def _preview(self, passes: Sequence[Pass]) -> list[Tensor]:
        """The states of all passes, under the very dropout that they are about to get."""
        with torch.no_grad(), self.in_precision(), own_random_state(self._device):
            return [self._scorer.states(one) for one in passes]

    def update(self, batch: Batch, rate: float) -> dict[str, float]:
        loss = self.accumulate(batch)
        self.scaler.unscale_(self.optimizer)
        limit = self._options.max_grad_norm or math.inf
        unclipped = torch.nn.utils.clip_grad_norm_(self.weights.values(), limit, foreach=self._device.type != "mps")
        norm = float(self.parallel.gathered(unclipped))
        # Under float16 an overflow is how the scaler finds its scale, and it skips that update itself.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            raise PhasetraceError("The loss or its gradient is not finite. Branch with a lower learning_rate.")
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        with self.parallel.stepping():
            self._allocate_moments()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()
        return {"loss": loss, "grad_norm": norm}

    def _allocate_moments(self) -> None:
        """All or none. AdamW does it group by group, and would run out of memory with some weights already changed."""
        new = [one for one in self.weights.values() if one.grad is not None and not self.optimizer.state.get(one)]
        self.optimizer.state.update(
            {
                weight: {
                    "step": torch.zeros((), dtype=torch.float32, device=weight.device),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }
                for weight in new
            }
        )

"""From a batch to an update of the weights: gradient accumulation, mixed precision, clipping and AdamW."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from phasetrace.errors import InputError, PhasetraceError
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.scoring.prefix_sharing import ForwardPass
from phasetrace.models.scoring.scorer import in_token_order
from phasetrace.models.temporary_modes import fork_random_state
from phasetrace.training.data_parallel import choose_strategy
from phasetrace.training.objectives.base import Batch, ScoredTokens, TrainingContext, mean_token_loss
from phasetrace.training.objectives.rank_penalty import BatchRankPenalty
from phasetrace.training.options import Precision, TrainingOptions


def default_precision(device: torch.device) -> Precision:
    """Return bfloat16 for a CUDA device that has it, float16 for an older one, and float32 for any other device."""
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Turn an out-of-memory error that smaller forward passes could not avoid into a message with the remedies."""
    try:
        yield
    except Exception as error:
        if isinstance(error, PhasetraceError) or not is_out_of_memory(error):
            raise
        raise PhasetraceError(
            "The training does not fit in memory. Each trainable weight takes 16 bytes with its gradient and AdamW's "
            'moments, and 20 with a reference. Train with LoRA, or shard it with distributed="fsdp".'
        ) from error


class TrainingOptimizer:
    """AdamW on a model's trainable weights, with all that it takes to get a batch's gradient in one process or many.

    It chooses the data-parallel `strategy`, and tells the context how to get at the model's full weights under it.
    """

    def __init__(self, context: TrainingContext, options: TrainingOptions) -> None:
        self._scorer, self._options, self._device = context.lm.scorer, options, context.lm.model.device
        if options.rank_penalty and self._scorer.head is None:
            raise InputError("This model's output head cannot be run apart from it, so rank_penalty cannot be used.")
        self.strategy = choose_strategy(context.lm, options.distributed, options.activation_checkpointing)
        context.full_weights = self.strategy.full_weights
        context.reference.may_stay_in_memory = self.strategy.name != "FSDP"
        self.weights, self.processes = self.strategy.weights, self.strategy.processes
        matrices = [weight for weight in self.weights.values() if weight.ndim > 1]
        vectors = [weight for weight in self.weights.values() if weight.ndim <= 1]
        groups = [{"params": matrices, "weight_decay": options.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
        beta1, beta2 = map(float, options.adam_betas)
        self.adamw = torch.optim.AdamW(groups, betas=(beta1, beta2), fused=True)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=options.precision == "float16")

    def autocast(self) -> torch.autocast:
        """Return a context in which the model computes in the training's precision."""
        dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(self._options.precision or "")
        # The cache would keep its half copy of a weight after the reference has been swapped in or out.
        return torch.autocast(self._device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def step(self, batch: Batch, learning_rate: float) -> dict[str, float]:
        """Update the weights on one batch, and return its `loss` and its `grad_norm` before clipping."""
        loss = self._accumulate_gradients(batch)
        self.scaler.unscale_(self.adamw)
        limit = self._options.max_grad_norm or math.inf
        unclipped = torch.nn.utils.clip_grad_norm_(self.weights.values(), limit, foreach=self._device.type != "mps")
        norm = float(self.strategy.gather(unclipped))
        # Under float16 an overflow is how the scaler finds its scale, and it skips that update itself.
        if not math.isfinite(loss) or not (math.isfinite(norm) or self.scaler.is_enabled()):
            raise PhasetraceError("The loss or its gradient is not finite. Start a new run with a lower learning_rate.")
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        with self.strategy.updating_weights():
            self._allocate_moments()
            self.scaler.step(self.adamw)
            self.scaler.update()
        self.adamw.zero_grad()
        return {"loss": loss, "grad_norm": norm}

    def _accumulate_gradients(self, batch: Batch) -> float:
        """Leave the gradient of the whole batch's loss in the weights, and return that loss."""
        # The scaler starts at its first use, which a process with no sequences would miss.
        self.scaler.scale(torch.zeros((), device=self._device))
        penalty = None
        if self._options.rank_penalty and self.processes.world_size > 1:
            penalty = BatchRankPenalty(self._options.rank_penalty, self._states_of_all_processes(batch))
        shares = self.strategy.run_everywhere(lambda: self._backward(batch, penalty), batch.sequences)
        self.strategy.average_gradients()
        batch.after_backward(torch.cat([logprobs for _, logprobs in shares if logprobs is not None]).to(self._device))
        return float(sum(loss for loss, _ in shares))

    def _backward(self, batch: Batch, penalty: BatchRankPenalty | None) -> tuple[float, Tensor | None]:
        """Backpropagate this process's share of the batch, and return that share's loss and log-probabilities."""
        self.adamw.zero_grad()
        passes, losses, all_logprobs = self._passes(batch), [], []
        batch_loss, rank_penalty = batch.loss or mean_token_loss(batch.sequences), self._options.rank_penalty
        # The penalty's gradient needs the covariance of the whole batch, before any backward pass.
        if rank_penalty and not penalty and len(passes) > 1:
            penalty = BatchRankPenalty(rank_penalty, self._hidden_states(passes))
        dummy_passes = self.strategy.dummy_passes(len(passes))
        for forward_pass in passes:
            with self.autocast():
                states, logprobs = self.strategy.forward(forward_pass, batch.temperature)
            loss = batch_loss(logprobs, ScoredTokens(forward_pass.targets, forward_pass.owners, forward_pass.places))
            if rank_penalty and not penalty:
                penalty = BatchRankPenalty(rank_penalty, [states])
            # Each loss is already a part of the whole batch's, and torch takes the mean over processes.
            self.scaler.scale(self.processes.world_size * (loss + penalty(states) if penalty else loss)).backward()
            losses.append(loss.detach())
            all_logprobs.append(logprobs.detach())
        for forward_pass in dummy_passes:
            with self.autocast():
                logprobs = self.strategy.forward(forward_pass, 1.0)[1]
            self.scaler.scale(0 * logprobs.sum()).backward()
        if penalty:
            batch.stats |= {"batch_rankme": penalty.rankme, "rank_penalty": penalty.value}
        return (float(torch.stack(losses).sum()), in_token_order(passes, all_logprobs).cpu()) if passes else (0.0, None)

    def _passes(self, batch: Batch) -> list[ForwardPass]:
        return self._scorer.passes(batch.sequences, batch.together, self._options.micro_batch_size, self.processes)

    def _states_of_all_processes(self, batch: Batch) -> list[Tensor]:
        def local_states() -> list[Tensor]:
            return [states.cpu() for states in self._hidden_states(self._passes(batch))]

        with self.strategy.full_weights():
            shares = self.processes.on_every_process(
                "states", lambda: self._scorer.retry_on_oom(local_states, batch.sequences)
            )
        return [states.to(self._device) for share in shares for states in share]

    def _hidden_states(self, passes: Sequence[ForwardPass]) -> list[Tensor]:
        """Return the last hidden states of the passes, under the very dropout that they are about to get."""
        with torch.no_grad(), self.autocast(), fork_random_state(self._device):
            return [self._scorer.states(forward_pass) for forward_pass in passes]

    def _allocate_moments(self) -> None:
        """Allocate AdamW's state for all weights before any is changed.

        AdamW itself does it group by group, and could run out of memory with half of the weights updated.
        """
        for weight in self.weights.values():
            if weight.grad is not None and not self.adamw.state.get(weight):
                step = torch.zeros((), dtype=torch.float32, device=weight.device)
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                self.adamw.state[weight] = {"step": step, **moments}

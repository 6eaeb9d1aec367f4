"""Data-parallel strategies: how processes share one model's gradient, by torch's DDP or its FSDP."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from phasetrace.distributed import ProcessGroupError, process_group
from phasetrace.errors import InputError, first_line
from phasetrace.models.features.hidden_states import find_blocks
from phasetrace.models.lm import LM
from phasetrace.models.scoring.prefix_sharing import ForwardPass
from phasetrace.models.temporary_modes import checkpoint_activations
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.training.objectives.reference_model import trainable_weights

T = TypeVar("T")

_DUMMY_BATCH = [Tokens([0, 0], [1])]


class _ScoringModule(nn.Module):
    """Runs the model and then its output head in one `forward`, since one module is what DDP and FSDP wrap."""

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        super().__init__()
        self.model, self.scorer, self.is_sharded = lm.model, lm.scorer, False
        self._checkpointed = list(find_blocks(lm.model) or []) if activation_checkpointing else []
        if activation_checkpointing and not self._checkpointed:
            raise InputError("This model's list of blocks was not found, so activation_checkpointing cannot be used.")

    def forward(self, forward_pass: ForwardPass, temperature: float) -> tuple[Tensor, Tensor]:
        if self.is_sharded and self.scorer.needs_separate_forwards(forward_pass):
            raise InputError("This model must run long sequences one by one, which FSDP cannot do. Lower max_tokens.")
        with checkpoint_activations(self._checkpointed):
            return self.scorer.states_and_logprobs(forward_pass, temperature)


class SingleProcessStrategy:
    """Training in one process, and the interface of the other strategies.

    Attributes:
        name: What the log calls the strategy.
        processes: The group that trains the model.
        weights: What the optimizer updates, by name.
        forward: A function from a forward pass and a temperature to its hidden states and log-probabilities.
    """

    name = ""

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        self.processes, self.weights, self._scorer = process_group(), trainable_weights(lm.model), lm.scorer
        self.forward: Any = _ScoringModule(lm, activation_checkpointing)

    def run_everywhere(self, backward: Callable[[], T], sequences: Sequence[Tokens]) -> list[T]:
        """Run `backward` in every process, again with smaller passes if memory runs out, and return all results."""
        return self.processes.on_every_process("a batch", lambda: self._scorer.retry_on_oom(backward, sequences))

    def dummy_passes(self, count: int) -> list[ForwardPass]:
        """Return the passes that this process must add to its `count` real ones, to keep step with the others."""
        return []

    def average_gradients(self) -> None:
        """Average the gradients over the processes, unless the backward passes have already done so."""

    def updating_weights(self) -> AbstractContextManager[None]:
        """Return the context of an update. If it fails in one process while others succeed, nothing may be saved."""
        return _fatal_for_group() if self.processes.world_size > 1 else nullcontext()

    def training(self) -> AbstractContextManager[None]:
        """Return the context in which all the steps are taken."""
        return nullcontext()

    def full_weights(self, *, trainable: bool = True) -> AbstractContextManager[None]:
        """Return a context in which the `LM` can be run. Without `trainable`, the caller supplies those weights."""
        return nullcontext()

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the whole of a tensor that may be sharded."""
        return tensor

    def shard_like(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """Return a copy of this process's part of a whole tensor, laid out as `weight` is."""
        return tensor.to(weight.device, copy=True)


class DDPStrategy(SingleProcessStrategy):
    """Every process holds the whole model.

    Gradients are averaged in one dummy pass after all the real ones, so a process that runs out of memory can try its
    share again by itself.
    """

    name = "DDP"

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        super().__init__(lm, activation_checkpointing)
        self.forward = nn.parallel.DistributedDataParallel(
            self.forward, broadcast_buffers=False, find_unused_parameters=True
        )

    def run_everywhere(self, backward: Callable[[], T], sequences: Sequence[Tokens]) -> list[T]:
        with self.forward.no_sync():
            return super().run_everywhere(backward, sequences)

    def average_gradients(self) -> None:
        with _fatal_for_group():
            (0 * self.forward(self._scorer.passes(_DUMMY_BATCH)[0], 1.0)[1].sum()).backward()


class FSDPStrategy(SingleProcessStrategy):
    """Every process holds a shard of a copy of the model.

    FSDP needs all processes to take the same passes, which sampling and measuring do not. Those run on the original
    model, whose weights are gathered for the occasion and are empty otherwise.
    """

    name = "FSDP"

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        sharded = copy.deepcopy(lm.model, {id(weight): weight for weight in lm.model.parameters()})
        super().__init__(LM(sharded, lm.tokenizer), activation_checkpointing)
        # The self-checks run now, while the weights are whole.
        if self._scorer.check_shortcuts()[0] != lm.scorer.check_shortcuts()[0]:
            raise InputError('This model cannot be copied, so it cannot be sharded. Use distributed="ddp".')
        self._original, self._depth, self.forward.is_sharded = lm.model, 0, True
        mesh = init_device_mesh(lm.model.device.type, (self.processes.world_size,))
        for module in [*(find_blocks(sharded) or ()), self.forward]:
            fully_shard(module, mesh=mesh)
        self.weights, self._shards = trainable_weights(sharded), dict(sharded.named_parameters())

    def run_everywhere(self, backward: Callable[[], T], sequences: Sequence[Tokens]) -> list[T]:
        with _fatal_for_group():
            result = backward()
        return self.processes.all_gather("a batch", result)

    def dummy_passes(self, count: int) -> list[ForwardPass]:
        return self._scorer.passes(_DUMMY_BATCH) * (max(self.processes.all_gather("passes", count)) - count)

    @contextmanager
    def training(self) -> Iterator[None]:
        self.forward.train(self._original.training)
        self._empty_original()
        try:
            yield
        except Exception as error:
            if not isinstance(error, ProcessGroupError):
                self._fill_original(trainable=True)
            raise
        self._fill_original(trainable=True)

    @contextmanager
    def full_weights(self, *, trainable: bool = True) -> Iterator[None]:
        if not self._depth:
            self._fill_original(trainable=trainable)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._empty_original()

    def gather(self, tensor: Tensor) -> Tensor:
        with _fatal_for_group():
            return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    def shard_like(self, tensor: Tensor, weight: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if tensor.shape != weight.shape:
            return super().shard_like(tensor, weight)
        return distribute_tensor(tensor.clone(), weight.device_mesh, weight.placements, src_data_rank=None)

    def _fill_original(self, *, trainable: bool) -> None:
        self.processes.all_gather("gathering weights", None)
        for name, weight in self._original.named_parameters():
            if trainable or not weight.requires_grad:
                weight.data = self.gather(self._shards[name].detach())

    def _empty_original(self) -> None:
        # The shapes stay. The value is NaN, so that a use by mistake cannot give a number.
        for weight in self._original.parameters():
            weight.data = weight.new_full((), math.nan).expand(weight.shape)


@contextmanager
def _fatal_for_group() -> Iterator[None]:
    """Make an error end this process without a save. The others have gone on, or wait where no message reaches them."""
    try:
        yield
    except ProcessGroupError:
        raise
    except Exception as error:
        raise ProcessGroupError(
            f"Process {process_group().rank} failed while the others depended on it: {first_line(error)} "
            "Run again to go on from the last save; if memory ran out, with a lower micro_batch_size."
        ) from error


def choose_strategy(lm: LM, distributed: bool | str, activation_checkpointing: bool) -> SingleProcessStrategy:
    """Return the strategy for the present process group: the one that `distributed` names, or accelerate's, or DDP."""
    if process_group().world_size == 1:
        return SingleProcessStrategy(lm, activation_checkpointing)
    if (device := lm.model.device).type == "cuda" and device.index != torch.cuda.current_device():
        raise InputError(f"Each process needs a GPU of its own, and one has {device}. Leave the device at auto.")
    accelerate_shards = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    use_fsdp = distributed == "fsdp" or (distributed != "ddp" and accelerate_shards)
    return (FSDPStrategy if use_fsdp else DDPStrategy)(lm, activation_checkpointing)

"""How the processes of a launch share one model's gradient: torch's DDP, or its FSDP."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from phasetrace.distributed import ProcessGroup, ProcessGroupError, process_group
from phasetrace.errors import InputError, first_line
from phasetrace.models.features.hidden_states import find_blocks
from phasetrace.models.lm import LM
from phasetrace.models.modes import recomputing
from phasetrace.models.scoring.prefix_sharing import Pass
from phasetrace.models.tokenization.tokens import Tokens
from phasetrace.training.objectives.reference_model import trainable

T = TypeVar("T")

_IDLE = [Tokens([0, 0], [1])]


class _Scoring(nn.Module):
    """All of a pass in one forward call, since that is what DDP and FSDP wrap. The head runs apart from the model."""

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        super().__init__()
        self.model, self.scorer = lm.model, lm.scorer
        self.is_sharded = False
        self._recomputed = list(find_blocks(lm.model) or []) if activation_checkpointing else []
        if activation_checkpointing and not self._recomputed:
            raise InputError("This model's list of blocks was not found, so activation_checkpointing cannot be used.")

    def forward(self, one: Pass, temperature: float) -> tuple[Tensor, Tensor]:
        if self.is_sharded and self.scorer.runs_apart(one):
            raise InputError(
                "This model changes with the length of a pair, which FSDP cannot follow. Lower max_tokens."
            )
        with recomputing(self._recomputed):
            return self.scorer.states_and_logprobs(one, temperature)


class OneProcess:
    """`weights` are what the optimizer updates. `forward` gives a pass's states and log-probabilities."""

    name = ""

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        self.team: ProcessGroup = process_group()
        self.weights = trainable(lm.model)
        self._lm = lm
        self.forward: Any = _Scoring(lm, activation_checkpointing)

    def each(self, work: Callable[[], T], sequences: Sequence[Tokens]) -> list[T]:
        """Every process's result of its part of a batch."""
        return self.team.on_every_process("a batch", lambda: self._lm.scorer.fitting(work, sequences))

    def idle_passes(self, own: int) -> list[Pass]:
        """Those that this process must add to its own, to keep step with the others."""
        return []

    def average_gradients(self) -> None:
        pass

    def stepping(self) -> AbstractContextManager[None]:
        """If one process fails to update its weights while others do, nothing of that may be saved."""
        return _in_step() if self.team.world_size > 1 else nullcontext()

    def training(self) -> AbstractContextManager[None]:
        return nullcontext()

    def whole(self, *, trained: bool = True) -> AbstractContextManager[None]:
        """The `LM` can be run by itself meanwhile. Without `trained`, the caller brings the trainable weights."""
        return nullcontext()

    def gathered(self, tensor: Tensor) -> Tensor:
        return tensor

    def part_of(self, tensor: Tensor, weight: Tensor) -> Tensor:
        """This process's part of a whole tensor, laid out as `weight` is."""
        return tensor.to(weight.device, copy=True)


class Replicated(OneProcess):
    name = "DDP"

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        super().__init__(lm, activation_checkpointing)
        self.forward = nn.parallel.DistributedDataParallel(
            self.forward, broadcast_buffers=False, find_unused_parameters=True
        )

    def each(self, work: Callable[[], T], sequences: Sequence[Tokens]) -> list[T]:
        with self.forward.no_sync():
            return super().each(work, sequences)

    def average_gradients(self) -> None:
        """In a pass of one token, once all have succeeded: so one may run out of memory and try again by itself."""
        with _in_step():
            (0 * self.forward(self._lm.scorer.passes(_IDLE)[0], 1.0)[1].sum()).backward()


class Sharded(OneProcess):
    """FSDP shards a twin of the model. Sampling and measuring take passes as they come, which FSDP cannot follow."""

    name = "FSDP"

    def __init__(self, lm: LM, activation_checkpointing: bool) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        twin = copy.deepcopy(lm.model, {id(weight): weight for weight in lm.model.parameters()})
        super().__init__(LM(twin, lm.tokenizer), activation_checkpointing)
        # The self-checks run now, while the weights are whole.
        if (self._lm.scorer.logits_of is None) != (lm.scorer.logits_of is None):
            raise InputError("This model cannot be copied, so it cannot be sharded.")
        self._plain, self._filled, self.forward.is_sharded = lm.model, 0, True
        mesh = init_device_mesh(lm.model.device.type, (self.team.world_size,))
        for module in [*(find_blocks(twin) or ()), self.forward]:
            fully_shard(module, mesh=mesh)
        self.weights, self._shards = trainable(twin), dict(twin.named_parameters())

    def each(self, work: Callable[[], T], sequences: Sequence[Tokens]) -> list[T]:
        with _in_step():
            result = work()
        return self.team.all_gather("a batch", result)

    def idle_passes(self, own: int) -> list[Pass]:
        return self._lm.scorer.passes(_IDLE) * (max(self.team.all_gather("passes", own)) - own)

    @contextmanager
    def training(self) -> Iterator[None]:
        self.forward.train(self._plain.training)
        self._empty()
        try:
            yield
        except Exception as error:
            if not isinstance(error, ProcessGroupError):
                self._fill(trained=True)
            raise
        self._fill(trained=True)

    @contextmanager
    def whole(self, *, trained: bool = True) -> Iterator[None]:
        if not self._filled:
            self._fill(trained=trained)
        self._filled += 1
        try:
            yield
        finally:
            self._filled -= 1
            if not self._filled:
                self._empty()

    def gathered(self, tensor: Any) -> Tensor:
        with _in_step():
            whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        return whole

    def part_of(self, tensor: Tensor, weight: Any) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        if tensor.shape != weight.shape:
            return super().part_of(tensor, weight)
        return distribute_tensor(tensor.clone(), weight.device_mesh, weight.placements, src_data_rank=None)

    def _fill(self, *, trained: bool) -> None:
        self.team.all_gather("gathering weights", None)
        for name, weight in self._plain.named_parameters():
            if trained or not weight.requires_grad:
                weight.data = self.gathered(self._shards[name].detach())

    def _empty(self) -> None:
        """The shapes stay. NaN, so that a use by mistake cannot give a number."""
        for weight in self._plain.parameters():
            weight.data = weight.new_full((), math.nan).expand(weight.shape)


@contextmanager
def _in_step() -> Iterator[None]:
    """The others go on meanwhile, or wait in a call where no message of ours reaches them."""
    try:
        yield
    except ProcessGroupError:
        raise
    except Exception as error:
        raise ProcessGroupError(
            f"Process {process_group().rank} failed while the others depended on it: {first_line(error)} "
            "Run again to go on from the last save; if memory ran out, with a lower micro_batch_size."
        ) from error


def parallel_for(lm: LM, wanted: bool | str, activation_checkpointing: bool) -> OneProcess:
    if process_group().world_size == 1:
        return OneProcess(lm, activation_checkpointing)
    if lm.model.device.type == "cuda" and lm.model.device.index != torch.cuda.current_device():
        raise InputError(
            f"Each process needs a GPU of its own, and one has {lm.model.device}. Leave the device at auto."
        )
    by_accelerate = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    kind = Sharded if wanted == "fsdp" or (wanted != "ddp" and by_accelerate) else Replicated
    return kind(lm, activation_checkpointing)

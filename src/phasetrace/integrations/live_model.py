"""Present a model that someone else's loop is training as an `LM`, even if it is compiled, wrapped or sharded."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import dispatch_model, init_empty_weights

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.errors import InputError
from phasetrace.models.device_memory import release_memory
from phasetrace.models.lm import LM
from phasetrace.models.loading.device_map import placement_of
from phasetrace.models.loading.loader import quiet_transformers
from phasetrace.models.plain.adapter import Part, PlainModel, as_language_model, is_hugging_face, unwrapped
from phasetrace.models.private_apis import forwards_without_autocast, model_from_config, remove_distributed_hooks
from phasetrace.models.temporary_modes import (
    fork_random_state,
    patch_forwards,
    restored_afterwards,
    restored_random_state,
    without_compilation,
)

_FSDP_PACKAGE = "torch.distributed.fsdp"


class LiveModel:
    """A model that is being trained. The arguments are those of `Monitor`.

    Attributes:
        is_sharded: Whether each process holds only a part of the weights, so that all must help to gather them.
    """

    def __init__(self, model: Any, tokenizer: Any, head: Part, blocks: Part, optimizer: Any) -> None:
        self._model, self._tokenizer, self._parts = unwrapped(model), tokenizer, (head, blocks)
        if any(hasattr(weight, "ds_id") for weight in self._model.parameters()):
            raise InputError("A model under ZeRO-3 cannot be gathered. Use FSDP, or trace the checkpoints.")
        # accelerate wraps the real optimizer.
        self._optimizer = getattr(optimizer, "optimizer", optimizer)
        self.is_sharded = any(type(module).__module__.startswith(_FSDP_PACKAGE) for module in self._model.modules())
        self.is_sharded |= any(hasattr(weight, "full_tensor") for weight in self._model.parameters())
        self._is_copied = self.is_sharded and is_hugging_face(self._model) and head is None and blocks is None
        is_flat = any(type(module).__name__ == "FullyShardedDataParallel" for module in self._model.modules())
        if is_flat and not self._is_copied:
            raise InputError("Under FSDP 1, only a Hugging Face model can be gathered. Use FSDP 2's fully_shard.")
        self._lm: LM | None = None
        trained = [weight for weight in self._model.parameters() if weight.requires_grad and weight.ndim > 1]
        # Not the first, since an update may leave most rows of an embedding table alone.
        self._sampled = [] if self._swaps_weights else trained[len(trained) // 2 :][:2]

    def sample_weights(self) -> list[torch.Tensor]:
        """Return copies of a few weights, by which a later update shows. This does not wait for a GPU."""
        shards = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in self._sampled)
        return [shard.detach()[:1].clone() for shard in shards]

    @property
    def device(self) -> torch.device:
        """The device that the model computes on. FSDP may keep its shards on the CPU meanwhile."""
        device: torch.device = next(self._model.parameters()).device
        is_offloaded = self.is_sharded and device.type == "cpu" and "nccl" in torch.distributed.get_backend()
        return torch.device("cuda", torch.cuda.current_device()) if is_offloaded else device

    @contextmanager
    def as_lm(self, needs_model: bool) -> Iterator[LM | None]:
        """Yield the model with the weights that would be evaluated, or None to a process that does not need it.

        If it is sharded, every process must call this. Afterwards the model and all random generators are as before.
        """
        if not (needs_model or self.is_sharded or self._swaps_weights):
            yield None
            return
        with self._evaluation_weights(), restored_random_state(self.device), without_compilation():
            if self._is_copied:
                yield from self._gathered_copy(needs_model)
                return
            weights = self._gather(needs_model) if self.is_sharded else {}
            if not needs_model:
                yield None
                return
            # accelerate wraps the forward pass in autocast, and a sweep of the same weights would not.
            with restored_afterwards(self._model), patch_forwards(forwards_without_autocast(self._model)):
                self._replace_weights(weights)
                self._lm = self._lm or LM(as_language_model(self._model, *self._parts), self._tokenizer)
                if isinstance(self._lm.model, PlainModel):
                    self._lm.scorer.forget_head()
                try:
                    yield self._lm
                finally:
                    if self.is_sharded:
                        # It holds the whole head, and the next step needs that memory.
                        vars(self._lm.model.get_output_embeddings()).pop("product", None)

    @property
    def _swaps_weights(self) -> bool:
        return all(callable(getattr(self._optimizer, method, None)) for method in ("eval", "train"))

    def _gather(self, needs_model: bool) -> dict[int, torch.Tensor]:
        """Return each sharded weight whole by its `id`. They go to the CPU, so that no process runs out amid this."""
        for module in self._model.modules():
            # After a forward pass with no backward one, FSDP leaves the outermost weights gathered, in lower precision.
            if callable(reshard := getattr(module, "reshard", None)):
                reshard()
        weights: dict[int, torch.Tensor] = {}
        for weight in (weight for weight in self._model.parameters() if hasattr(weight, "full_tensor")):
            whole = weight.detach().to(self.device).full_tensor()
            weights |= {id(weight): whole.cpu()} if needs_model else {}
        return weights

    def _replace_weights(self, weights: dict[int, torch.Tensor]) -> None:
        """Put the gathered weights in place of their shards, until the caller restores the model."""
        device, own = self.device, list(self._model.parameters())
        # Matrices of several types can be multiplied only under autocast, which measuring does without.
        types = {weight.dtype for weight in own if weight.ndim > 1}
        if torch.float32 in types and not is_hugging_face(self._model):
            halves = (weight for weight in own if weight.dtype in (torch.float16, torch.bfloat16))
            weights |= {id(weight): weights.get(id(weight), weight).detach().float() for weight in halves}
        whole = {key: torch.nn.Parameter(weights.pop(key).to(device), requires_grad=False) for key in list(weights)}
        if self.is_sharded:
            remove_distributed_hooks(self._model)
        for module in self._model.modules() if whole else ():
            for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, whole.get(id(weight), weight))

    @contextmanager
    def _evaluation_weights(self) -> Iterator[None]:
        """A schedule-free optimizer trains at one point, and its `eval` puts the model's real weights in place."""
        has_swapped = False
        if self._swaps_weights:
            before = self._weight_sums()
            self._optimizer.eval()
            # The trainer may have put them in place itself, to save them.
            has_swapped = self._weight_sums() != before
        try:
            yield
        finally:
            if has_swapped:
                self._optimizer.train()

    def _weight_sums(self) -> list[float]:
        weights = (weight.detach() for weight in self._model.parameters() if weight.requires_grad)
        shards = (weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights)
        return [float(shard.sum(dtype=torch.float32)) for shard in shards]

    def _gathered_copy(self, needs_model: bool) -> Iterator[LM | None]:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        weights = get_model_state_dict(self._model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        lm = LM(self._build_copy(weights), self._tokenizer) if needs_model else None
        del weights
        try:
            yield lm
        finally:
            # The caller still holds the object, and the next step needs its memory.
            if lm:
                vars(lm).clear()
            release_memory()

    def _build_copy(self, weights: dict[str, Any]) -> Any:
        """Return an unsharded model with these weights and the trained model's adapters, placed where it fits."""
        adapters = getattr(self._model, "peft_config", None)
        base = self._model.get_base_model() if adapters else getattr(self._model, "module", self._model)
        model_class = next(cls for cls in type(base).__mro__ if not cls.__module__.startswith(_FSDP_PACKAGE))
        with fork_random_state(torch.device("cpu")), quiet_transformers():
            # Buffers such as rotary tables are in no state dict, and so are made for real.
            with init_empty_weights(include_buffers=False):
                model = model_from_config(model_class, copy.deepcopy(base.config))
            model.generation_config = copy.deepcopy(base.generation_config)
            if adapters:
                import peft

                (name, config), *others = copy.deepcopy(adapters).items()
                model = peft.get_peft_model(model, config, name, low_cpu_mem_usage=True)
                for name, config in others:
                    model.add_adapter(name, config, low_cpu_mem_usage=True)
                model.set_adapter(self._model.active_adapter)
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        # The training's own shards and moments stay on the GPU, and may leave no room for all of the copy.
        if self.device.type == "cpu" or not (placement := placement_of(model, LoadOptions(str(self.device)))).devices:
            return model.to(self.device).eval()
        devices = {name: "cpu" if device == "disk" else device for name, device in placement.device_map(model).items()}
        return dispatch_model(model, devices).eval()

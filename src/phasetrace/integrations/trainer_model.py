"""Present the model inside another library's trainer as an `LM`, even if it is sharded or wrapped for autocast."""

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
from phasetrace.models.private_apis import forwards_without_autocast, model_from_config
from phasetrace.models.temporary_modes import fork_random_state, patch_forwards

_FSDP_PACKAGE = "torch.distributed.fsdp"


class TrainerModel:
    """A model that another trainer is training on `device`, with the `optimizer` that it uses, if that is known."""

    def __init__(self, model: Any, tokenizer: Any, device: torch.device, optimizer: Any = None) -> None:
        if any(hasattr(weight, "ds_id") for weight in model.parameters()):
            raise InputError("MeasureCallback cannot gather a model under ZeRO-3. Use FSDP, or trace the checkpoints.")
        self._model, self._tokenizer, self.dtype, self.device = model, tokenizer, model.dtype, device
        # accelerate wraps the real optimizer.
        self._optimizer = getattr(optimizer, "optimizer", optimizer)
        is_sharded = any(type(module).__module__.startswith(_FSDP_PACKAGE) for module in model.modules())
        self._lm = None if is_sharded else LM(model, tokenizer)

    @contextmanager
    def as_lm(self, *, needs_model: bool) -> Iterator[LM | None]:
        """Yield the model with the weights that the trainer would evaluate. Every process must call this.

        A sharded model is gathered into a copy in the process that `needs_model`, and the others get None.
        """
        with self._evaluation_weights():
            if self._lm is None:
                yield from self._gathered_copy(needs_model)
            else:
                # accelerate wraps the forward pass in autocast, and a sweep of the same weights would not.
                with patch_forwards(forwards_without_autocast(self._model)):
                    yield self._lm

    @contextmanager
    def _evaluation_weights(self) -> Iterator[None]:
        """A schedule-free optimizer trains at one point, and its `eval` puts the model's real weights in place."""
        has_swapped = False
        if all(callable(getattr(self._optimizer, method, None)) for method in ("eval", "train")):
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

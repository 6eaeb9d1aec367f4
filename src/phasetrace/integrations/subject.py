"""The model that someone else's trainer holds, in a form that can be measured."""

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
from phasetrace.models.loading.loader import placement_of, quiet
from phasetrace.models.modes import own_random_state, replaced_forwards

_FSDP = "torch.distributed.fsdp"


class Subject:
    def __init__(self, model: Any, tokenizer: Any, device: torch.device, optimizer: Any = None) -> None:
        if any(hasattr(weight, "ds_id") for weight in model.parameters()):
            raise InputError("MeasureCallback cannot gather a model under ZeRO-3. Use FSDP, or trace the checkpoints.")
        self._model, self._tokenizer, self.dtype = model, tokenizer, model.dtype
        self.device, self._optimizer = device, optimizer
        is_sharded = any(type(module).__module__.startswith(_FSDP) for module in model.modules())
        self._lm = None if is_sharded else LM(model, tokenizer)

    @contextmanager
    def as_it_is(self, *, wanted: bool) -> Iterator[LM | None]:
        """Every process must ask. A sharded model is gathered into a copy, in the one that wants it."""
        with self._as_evaluated(), self._whole(wanted) as lm:
            yield lm

    @contextmanager
    def _as_evaluated(self) -> Iterator[None]:
        """A schedule-free optimizer trains at one point, and its `eval` puts the model's real weights in place."""
        inner = getattr(self._optimizer, "optimizer", self._optimizer)
        if not (callable(getattr(inner, "eval", None)) and callable(getattr(inner, "train", None))):
            yield
            return
        before = self._sums()
        inner.eval()
        # The trainer may have put them in place itself, to save them.
        has_moved = self._sums() != before
        try:
            yield
        finally:
            if has_moved:
                inner.train()

    def _sums(self) -> list[float]:
        weights = (getattr(one, "_local_tensor", one) for one in self._model.parameters() if one.requires_grad)
        return [float(one.detach().sum(dtype=torch.float32)) for one in weights]

    @contextmanager
    def _whole(self, wanted: bool) -> Iterator[LM | None]:
        if self._lm:
            # accelerate wraps the forward pass in autocast, and a sweep of the same weights would not.
            plain = {one: one._original_forward for one in self._model.modules() if "_original_forward" in vars(one)}
            with replaced_forwards(plain):
                yield self._lm
            return
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        weights = get_model_state_dict(self._model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        lm = LM(self._copy(weights), self._tokenizer) if wanted else None
        del weights
        try:
            yield lm
        finally:
            # The caller still holds it, and the next step needs the room.
            if lm:
                vars(lm).clear()
            release_memory()

    def _copy(self, weights: dict[str, Any]) -> Any:
        adapters = getattr(self._model, "peft_config", None)
        inner = self._model.get_base_model() if adapters else getattr(self._model, "module", self._model)
        kind: Any = next(one for one in type(inner).__mro__ if not one.__module__.startswith(_FSDP))
        with own_random_state(torch.device("cpu")), quiet():
            # Buffers such as rotary tables are in no state dict, and so are made for real.
            with init_empty_weights(include_buffers=False):
                model = kind._from_config(copy.deepcopy(inner.config))
            model.generation_config = copy.deepcopy(inner.generation_config)
            if adapters:
                import peft

                (name, config), *others = copy.deepcopy(adapters).items()
                model = peft.get_peft_model(model, config, name, low_cpu_mem_usage=True)
                for name, config in others:
                    model.add_adapter(name, config, low_cpu_mem_usage=True)
                model.set_adapter(self._model.active_adapter)
        model.load_state_dict(weights, assign=True)
        model.tie_weights()
        if self.device.type == "cpu":
            return model.eval()
        # The training's own shards and moments stay on the device, and may leave no room for all of the copy.
        placement = placement_of(model, LoadOptions(str(self.device)))
        if not placement.devices:
            return model.to(self.device).eval()
        places = {name: "cpu" if at == "disk" else at for name, at in placement.device_map(model).items()}
        return dispatch_model(model, places).eval()

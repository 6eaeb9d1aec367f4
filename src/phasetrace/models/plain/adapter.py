"""`PlainModel` gives any module from token ids to logits the few methods of a Hugging Face model that `LM` uses."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PreTrainedConfig

from phasetrace.errors import CheckpointError, InputError, first_line
from phasetrace.models.device_memory import is_out_of_memory
from phasetrace.models.features.hidden_states import StopForward
from phasetrace.models.plain.head_routing import HeadPlace, HeadRouter, Product
from phasetrace.models.plain.structure import Calls, gives_logits, logits_in, named_part
from phasetrace.models.temporary_modes import patch_forwards, plain_inference

Part = str | nn.Module | None

# Only the ids 0 and 1, since the size of the vocabulary is not known yet.
_TRIAL = [[0, 1, 1, 0, 1], [1, 0, 0, 1, 1]]


def unwrapped(model: Any) -> Any:
    """Return the module inside DDP's and torch.compile's wrappers, or the model itself if it has none."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module; not {model!r:.60}.")
    # Twice, since either wrapper may be the outer one.
    for _ in range(2):
        model = extract_model_from_parallel(model, keep_torch_compile=False)
    return model


def is_hugging_face(model: Any) -> bool:
    """Return whether a model is one of transformers' causal language models, or has an adapter around one."""
    return isinstance(getattr(model, "config", None), PreTrainedConfig) and hasattr(model, "get_output_embeddings")


def as_language_model(model: Any, head: Part = None, blocks: Part = None) -> Any:
    """Return a Hugging Face model as it is, unless its parts are named, and any other module as a `PlainModel`."""
    if is_hugging_face(model) and head is None and blocks is None:
        return model
    return (
        as_language_model(inner, head, blocks)
        if (inner := unwrapped(model)) is not model
        else PlainModel(model, head, blocks)
    )


class _Head(nn.Module):
    """Stands in for the model's output head, which need not be a module, so that hooks can read and edit its input."""

    product: Product

    def forward(self, states: Tensor) -> Tensor:
        # An einsum takes only the number of axes that it names.
        return self.product(states) if states.ndim == 3 else self.product(states[None])[0]


class PlainModel(nn.Module):
    """A module from token ids of shape (rows, tokens) to logits, which is used in place.

    Args:
        module: The module. It may return the logits of the last position alone.
        head: Its output head or that one's name, if it is not to be found by structure.
        blocks: Its list of blocks or that one's name, likewise.

    Attributes:
        plain_blocks: The blocks, or None if none were found.
    """

    def __init__(self, module: nn.Module, head: Part = None, blocks: Part = None) -> None:
        super().__init__()
        if next(module.parameters(), None) is None:
            raise InputError("The model has no weights.")
        self.module, self._head, self._place = module, _Head(), HeadPlace()
        # In a list, since as an attribute it would count as a second part of this module.
        self._named_head = [] if head is None else [named_part(module, head, "head")]
        calls = Calls(torch.tensor(_TRIAL, device=self.device))
        with plain_inference(self):
            logits = self._find_head(calls)
        found = calls.find_blocks(module) if blocks is None else list(named_part(module, blocks, "blocks").children())
        if blocks is not None and not calls.are_blocks(found):
            raise InputError("The blocks must run once each and in order, and give (rows, tokens, width) each.")
        self.plain_blocks = nn.ModuleList(found) if found else None
        if not calls.embeddings:
            # Only its size, its device and its dtype are read.
            size = (logits.shape[-1], self._width)
            calls.embeddings.append(nn.Embedding.from_pretrained(logits.new_zeros((), dtype=self.dtype).expand(size)))
        self._embeddings = calls.embeddings[:1]
        context = calls.context_length(module, found)
        self.config = PreTrainedConfig(num_hidden_layers=len(found) or None, max_position_embeddings=context)

    @property
    def device(self) -> torch.device:
        """The device of its first weight."""
        return next(self.module.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        """The type of its largest matrix of floating-point weights."""
        return weights_dtype(self.module)

    def get_input_embeddings(self) -> nn.Embedding:
        """Return the table in which the token ids are looked up."""
        return self._embeddings[0]

    def get_output_embeddings(self) -> nn.Module:
        """Return the module that stands in for the output head."""
        return self._head

    def forward(self, input_ids: Tensor, use_cache: bool = False) -> SimpleNamespace:
        """Return a record whose `logits` have the shape (rows, tokens, vocabulary). There is no mask and no cache."""
        try:
            logits, _ = self._run(input_ids, self._place)
        except Exception as error:
            if isinstance(error, StopForward | CheckpointError) or is_out_of_memory(error):
                raise
            raise RuntimeError(
                f"The model fails on {input_ids.shape[1]:,} tokens, which may be more than its context "
                f"({type(error).__name__}: {first_line(error)})"
            ) from error
        return SimpleNamespace(logits=logits.reshape(*input_ids.shape, logits.shape[-1]))

    def _run(self, ids: Tensor, place: HeadPlace) -> tuple[Tensor, HeadRouter]:
        self._head_inputs: list[torch.Size] = []

        def through_head(states: Tensor, product: Product) -> Tensor:
            self._head_inputs.append(states.shape)
            if states.shape[:-1] not in (ids.shape, (ids.numel(),)):
                return product(states)
            self._head.product, self._width = product, states.shape[-1]
            return self._head(states.reshape(*ids.shape, -1)).reshape(*states.shape[:-1], -1)  # type: ignore[no-any-return]

        def routed(forward: Product) -> Product:
            return lambda states: through_head(states, forward)

        forwards = {head: routed(head.forward) for head in self._named_head}
        with (
            patch_forwards(forwards) if forwards else nullcontext(),
            HeadRouter(ids.shape, place, through_head) as router,
        ):
            return logits_in(self.module(ids)), router

    def _moves_logits(self, ids: Tensor, place: HeadPlace, logits: Tensor) -> bool:
        def shifted(states: Tensor, product: Product) -> Tensor:
            return product(states) + 1

        with HeadRouter(ids.shape, place, shifted):
            return not torch.equal(logits_in(self.module(ids)), logits)

    def _find_head(self, calls: Calls) -> Tensor:
        """Set the head's place, check that the logits still are the module's own, and return them."""
        ids, advice = calls.ids, "Name it with head=, or with --lm-head."
        try:
            with calls.recording(self.module):
                expected, router = self._run(ids, HeadPlace())
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"The model cannot be called with token ids alone, of shape (rows, tokens): {type(error).__name__}: "
                f"{first_line(error)} Wrap it in a module whose forward takes them and returns logits."
            ) from error
        if not self._named_head:
            shapes = [shape for shape, _ in router.products]
            fitting = [index for index, (_, output) in enumerate(router.products) if gives_logits(output, expected)]
            places = [HeadPlace(shapes[index], shapes[:index].count(shapes[index])) for index in reversed(fitting)]
            # A head that starts at zero gives equal logits, which any product's output would fit.
            if bool((expected == expected.flatten()[0]).all()):
                places = [place for place in places if self._moves_logits(ids, place, expected)]
            if not places:
                raise InputError(f"The model's output head was not found. {advice}")
            self._place = places[0]
        if expected.numel() < ids.numel() * expected.shape[-1] and router.narrowings:
            self._place = self._place._replace(narrowing=router.narrowings - 1)
        logits, _ = self._run(ids, self._place)
        if [shape[:-1] for shape in self._head_inputs] not in ([ids.shape], [(ids.numel(),)]):
            shapes_seen = ", ".join(str(tuple(shape)) for shape in self._head_inputs) or "nothing"
            raise InputError(
                f"For ids of shape {tuple(ids.shape)}, the output head must run once, on one vector a token, but it "
                f"gets {shapes_seen}. Wrap the model in a module that returns the logits of every position."
            )
        last, own = (tensor.reshape(len(ids), -1, tensor.shape[-1])[:, -1].float() for tensor in (logits, expected))
        if not torch.allclose(last, own, rtol=0.05, atol=0.05 * float(own.nan_to_num(0, 0, 0).std()), equal_nan=True):
            raise InputError("The model gives other logits for the same ids from one call to the next, in eval mode.")
        return logits


def weights_dtype(module: nn.Module) -> torch.dtype:
    """Return the type of a module's largest matrix of floating-point weights."""
    return max((weight for weight in module.parameters() if weight.is_floating_point()), key=Tensor.numel).dtype

"""Build a small randomly initialised model, with a tokenizer of a task's words or one trained on the data."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import tokenizers
import torch
import transformers
from pydantic import Field

from phasetrace.errors import InputError, first_line
from phasetrace.models.temporary_modes import fork_random_state
from phasetrace.settings import Count, Positive, ValidatedSettings, refuse_unknown
from phasetrace.tokenizer_folders import pretrained_tokenizer

EOS = "<eos>"


@dataclass
class Scratch(ValidatedSettings):
    """A description of a new model, which `train` initialises from its seed and trains from scratch.

    Attributes:
        architecture: "gpt2", "mistral" or "gpt_neox". None of them gets dropout.
        layers: The number of transformer blocks.
        width: The hidden size. It must be a multiple of `heads`, and an even one except for GPT-2.
        heads: The number of attention heads.
        mlp: The hidden size of each MLP. The default is four times `width`.
        context: The context length. The default is what the data need.
        vocabulary: The size of the byte-level BPE that is trained on the data, if no `tokenizer` is named and the
            task has no list of words of its own.
        tokenizer: The folder or hub name of an existing tokenizer.
        init_std: The standard deviation of the initial weights. The default is √(0.4 / width).
        config: Values that override those in the model's transformers config.
    """

    architecture: Literal["gpt2", "mistral", "gpt_neox"] = "gpt2"
    layers: Annotated[int, Field(ge=1, le=1000)] = 2
    width: Annotated[int, Field(ge=1, le=100_000)] = 64
    heads: Count = 4
    mlp: Count | None = None
    context: Count | None = None
    vocabulary: Annotated[int, Field(ge=257, le=10**6)] = 2048
    tokenizer: str | None = None
    init_std: Positive | None = None
    config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (self.heads * (1 if self.architecture == "gpt2" else 2)):
            even = "" if self.architecture == "gpt2" else "an even "
            raise InputError(f"A width of {self.width} is not {even or 'a '}multiple of {self.heads} heads.")
        refuse_unknown(
            self.config, transformers.AutoConfig.for_model(self.architecture).to_dict(), "The model's config"
        )


def new_tokenizer(scratch: Scratch, words: Sequence[str] | None, texts: Callable[[], Iterable[str]]) -> Any:
    """Return the tokenizer that `scratch` names, else one of a task's `words`, else a BPE trained on `texts()`."""
    if scratch.tokenizer:
        try:
            return pretrained_tokenizer(scratch.tokenizer)
        except Exception as error:
            raise InputError(f"The tokenizer {scratch.tokenizer} cannot be loaded: {first_line(error)}") from error
    backend = _word_tokenizer(words) if words else _train_byte_level_bpe(texts(), scratch.vocabulary)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, pad_token=EOS, model_input_names=["input_ids", "attention_mask"]
    )


def new_model(scratch: Scratch, tokenizer: Any, context: int, seed: int) -> Any:
    """Build the model that `scratch` describes, in float32 on the CPU. `context` is the length that the data need."""
    mlp = scratch.mlp or 4 * scratch.width
    by_architecture: dict[str, dict[str, Any]] = {
        # GPT-2's own activation, as one fused operation.
        "gpt2": {"n_inner": mlp, "activation_function": "gelu_pytorch_tanh"}
        | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        "mistral": {"intermediate_size": mlp, "num_key_value_heads": scratch.heads, "sliding_window": None},
        "gpt_neox": {"intermediate_size": mlp},
    }
    settings = {
        "vocab_size": len(tokenizer),
        "hidden_size": scratch.width,
        "num_hidden_layers": scratch.layers,
        "num_attention_heads": scratch.heads,
        "max_position_embeddings": scratch.context or context,
        # Pythia's rule. The usual 0.02 suits a width of 1,000, and leaves a narrow model on a plateau.
        "initializer_range": scratch.init_std or math.sqrt(0.4 / scratch.width),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        # An embedding that is declared to be padding gets no gradient.
        "pad_token_id": None,
    }
    # GPT-2 has names of its own for these, and the usual name would win over the user's.
    names = transformers.AutoConfig.for_model(scratch.architecture).attribute_map
    settings = {names.get(name, name): value for name, value in settings.items()}
    try:
        config = transformers.AutoConfig.for_model(
            scratch.architecture, **settings | by_architecture[scratch.architecture] | scratch.config
        )
        with fork_random_state(torch.device("cpu"), seed):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            ).eval()
    except Exception as error:
        raise InputError(f"The model cannot be built: {first_line(error)}") from error


def _word_tokenizer(words: Sequence[str]) -> Any:
    """Build a tokenizer of whole words. It has no unknown token, so text from outside the task is refused."""
    ordered = list(dict.fromkeys([EOS, *map(str, words)]))
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(ordered)}))
    longest_first = sorted(ordered[1:], key=len, reverse=True)
    pattern = "|".join("".join(f"\\x{{{ord(letter):x}}}" for letter in word) for word in longest_first)
    steps: list[Any] = [tokenizers.pre_tokenizers.WhitespaceSplit()]
    steps.append(tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(steps)
    return backend


def _train_byte_level_bpe(texts: Iterable[str], size: int) -> Any:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, special_tokens=[EOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    return backend

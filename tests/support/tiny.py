"""Tiny models, with a tokenizer of whole words."""

import json

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{number}" for number in range(93)]
SPECIAL = ["<eos>", "<bos>", "<unk>"]

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2}
_SLIDING = {**_GROUPED, "head_dim": 8, "sliding_window": 5}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4},
    "gpt_neox": _SHAPE,
    "llama": _GROUPED,
    "mistral": _SLIDING,
    "olmo2": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": {**_GROUPED, "head_dim": 8},
    "gemma": {**_GROUPED, "head_dim": 8},
    "gemma2": _SLIDING,
    "gemma3_text": _SLIDING,
    "phi3": _GROUPED,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "opt": {**_SHAPE, "ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": {"hidden_size": 32, "n_layer": 3, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3},
}


def tokenizer(template=None, **special):
    backend = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(SPECIAL + WORDS)}, unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if template:
        backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<eos>", 0), ("<bos>", 1)])
    names = {"eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>", **special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)


def model(architecture="gpt_neox", seed=0, **overrides):
    torch.manual_seed(seed)
    ids = {"vocab_size": len(SPECIAL + WORDS), "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    settings = {**ids, "initializer_range": 0.2, "max_position_embeddings": 64, **ARCHITECTURES[architecture]}
    config = transformers.AutoConfig.for_model(architecture, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, seed=0, built=None, **options):
    (built or model(seed=seed)).save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def save_series(folder, steps):
    return [save(folder / f"checkpoint-{step}", seed=step) for step in steps]


def texts(count=80, seed=0, longest=20):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(2, longest + 1))) for _ in range(count)]


def write_texts(path, count=80, seed=0):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts(count, seed)))
    return path


def plain_states(built, ids):
    """transformers' own hidden states for one text: an array of (tokens, width) for each layer."""
    with torch.no_grad():
        states = built(torch.tensor([ids]), output_hidden_states=True, use_cache=False).hidden_states
    return [layer[0].numpy() for layer in states]

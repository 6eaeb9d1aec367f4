"""Tokenizers that spell any text, and models that say what they are told to."""

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

from support import tiny

EOS = "<eos>"
CHAT = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
THINKING = CHAT.replace("'<|assistant|>'", "'<|assistant|><think>\n'").replace(
    "m.content", "m.content.split('</think>')[-1]"
)
MARKS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]


def tokenizer(template=None, special=MARKS, words=(), eos=EOS, **names):
    """One token a byte, and one for each of `special` and `words`."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({sign: index for index, sign in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([EOS, *special])
    backend.add_tokens(list(words))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, chat_template=template, **names
    )


def sentencepiece(legacy, template=None):
    """As Llama 2's: it puts a space before a text, and drops the first one that it decodes."""
    signs = [*"abcdefghijklmnopqrstuvwxyz0[]/\n▁"]
    merges = [("▁", sign) for sign in signs[:26]]
    vocabulary = {piece: index for index, piece in enumerate([*signs, *map("".join, merges)])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, chat_template=template)


def model(words, seed=0, **changes):
    settings = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "bos_token_id": None}
    return tiny.model("llama", seed, **settings | {"max_position_embeddings": 512} | changes)


def saying(words, script, **changes):
    """A model in which each token of `script` leads to the next, and any other token to the first."""
    built, ids = model(words, **changes), words.convert_tokens_to_ids([*script, words.eos_token])
    with torch.no_grad():
        for name, weight in built.named_parameters():
            weight.fill_("norm" in name)
        states = torch.zeros(len(words), dtype=torch.long)
        states[ids[:-1]] = torch.arange(1, len(ids))
        built.get_input_embeddings().weight.copy_(torch.eye(32)[states])
        for state, token in enumerate(ids):
            built.get_output_embeddings().weight[token, state] = 8
    return built


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}

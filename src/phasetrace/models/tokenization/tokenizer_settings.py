"""Record how a tokenizer encodes text, apart from its vocabulary, and apply those settings to another tokenizer.

A later stage of training often ships the same vocabulary with a BOS added or dropped, or another EOS. Measured each in
its own way, two stages would differ even if their weights did not.
"""

import copy
import json
import re
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, models, processors

from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.runs.records import digest

_PREPROCESSING = ("normalizer", "pre_tokenizer")


def declares_chat_model(tokenizer: Any, eos_ids: list[int], name: str = "") -> bool | None:
    """Return whether a model's files and name show it to be a chat model, or None if they leave that open.

    A chat model has a chat template, and declares the token that ends a turn as an EOS. A template is not enough.
    """
    if not tokenizer.chat_template or has_base_model_name(name):
        return False
    return all(end in eos_ids for end in turn_ends(tokenizer)[:1]) or None


def has_base_model_name(name: str) -> bool:
    """Return whether a model's name ends in "-base" or "-pt". Only this tells DeepSeek's base and chat models apart."""
    return bool(re.search(r"\w[-_](base|pt)/?$", name, re.IGNORECASE))


@dataclass(frozen=True)
class TokenizerSettings:
    """What decides the ids that a checkpoint reads for a text. All values are JSON, so that a run can store them.

    Attributes:
        vocabulary: A digest of the vocabulary, without added tokens.
        prefix: The tokens that go before every text.
        bos: The BOS token.
        eos: The token that ends a text.
        preprocessing: The tokenizer's normalizer and pre-tokenizer, as in tokenizer.json.
        chat_template: A digest of the chat template.
        context: The model's context length.
        chat: Whether it is a chat model, or None if its files do not show that.
    """

    vocabulary: str
    prefix: list[str]
    bos: str | None
    eos: str | None
    preprocessing: dict[str, Any]
    chat_template: str
    context: int
    chat: bool | None = None

    @classmethod
    def of(cls, tokenizer: Any, eos_ids: list[int], context: int) -> "TokenizerSettings":
        """Read the settings from a tokenizer, given its model's EOS ids and context length."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        # Added tokens are left out, since fine-tuning often adds a few for padding or for a chat template.
        vocabulary = backend.get_vocab(with_added_tokens=False) if backend else tokenizer.get_vocab()
        saved = json.loads(backend.to_str()) if backend else {}
        return cls(
            vocabulary=digest(vocabulary),
            prefix=tokenizer.convert_ids_to_tokens(tokens.prefix_ids(tokenizer)),
            bos=tokenizer.bos_token,
            eos=tokenizer.convert_ids_to_tokens(eos_ids[0]) if eos_ids else None,
            preprocessing={name: saved.get(name) for name in _PREPROCESSING},
            chat_template=digest(tokenizer.chat_template),
            context=context,
            chat=declares_chat_model(tokenizer, eos_ids),
        )

    @property
    def rules(self) -> list[Any]:
        """The settings that affect plain text. Tokenizers with one vocabulary and equal rules give it the same ids."""
        return [self.prefix, self.bos, self.eos, self.preprocessing]

    def apply_to(self, tokenizer: Any) -> Any:
        """Return a copy of a tokenizer of this vocabulary with these settings, as far as it has the tokens for them."""
        changed, vocabulary = copy.deepcopy(tokenizer), tokenizer.get_vocab()
        for name, token in (("bos_token", self.bos), ("eos_token", self.eos)):
            if token is None or token in vocabulary:
                setattr(changed, name, token)
        backend = getattr(changed, "backend_tokenizer", None)
        if backend is None:
            return changed
        empty = json.loads(Tokenizer(models.BPE()).to_str())
        steps = Tokenizer.from_str(json.dumps(empty | self.preprocessing))
        backend.normalizer, backend.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
        if all(token in vocabulary for token in self.prefix):
            # A template cannot spell a token that holds a colon or a space, so each goes by a name.
            named = [
                {"id": f"prefix{index}", "ids": [vocabulary[token]], "tokens": [token]}
                for index, token in enumerate(self.prefix)
            ]
            template = [*(token["id"] for token in named), "$A"]
            backend.post_processor = processors.TemplateProcessing(template, special_tokens=named)
        return changed

"""How a tokenizer turns text into ids, beyond its vocabulary, and making one tokenizer follow another in that.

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


def declared_chat(tokenizer: Any, eos_ids: list[int], name: str = "") -> bool | None:
    """A chat model has a template, and declares the end of a turn as an EOS. None if it only has the template."""
    if not tokenizer.chat_template or is_named_base(name):
        return False
    return all(end in eos_ids for end in turn_ends(tokenizer)[:1]) or None


def is_named_base(name: str) -> bool:
    """DeepSeek's base models have all the files of its chat models."""
    return bool(re.search(r"\w[-_](base|pt)/?$", name, re.IGNORECASE))


@dataclass(frozen=True)
class TextFormat:
    """All values are JSON, so that a run can store them.

    `vocabulary` and `chat_template` are digests. `prefix` holds the tokens that go before every text, `eos` the one
    that ends it, and `preprocessing` the normalizer and the pre-tokenizer. `context` is the model's context length.
    `chat` says whether it is a chat model, and is None where its files do not show that.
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
    def of(cls, tokenizer: Any, stop_ids: list[int], context: int) -> "TextFormat":
        backend = getattr(tokenizer, "backend_tokenizer", None)
        # Added tokens are left out, since fine-tuning often adds a few for padding or for a chat template.
        vocabulary = backend.get_vocab(with_added_tokens=False) if backend else tokenizer.get_vocab()
        saved = json.loads(backend.to_str()) if backend else {}
        return cls(
            vocabulary=digest(vocabulary),
            prefix=tokenizer.convert_ids_to_tokens(tokens.prefix_ids(tokenizer)),
            bos=tokenizer.bos_token,
            eos=tokenizer.convert_ids_to_tokens(stop_ids[0]) if stop_ids else None,
            preprocessing={name: saved.get(name) for name in _PREPROCESSING},
            chat_template=digest(tokenizer.chat_template),
            context=context,
            chat=declared_chat(tokenizer, stop_ids),
        )

    @property
    def rules(self) -> list[Any]:
        """Equal for two tokenizers of one vocabulary that give a plain text the same ids."""
        return [self.prefix, self.bos, self.eos, self.preprocessing]

    def applied_to(self, tokenizer: Any) -> Any:
        """A copy of a tokenizer with this vocabulary that follows these rules, as far as it has the tokens for them."""
        follower, vocabulary = copy.deepcopy(tokenizer), tokenizer.get_vocab()
        for name, token in (("bos_token", self.bos), ("eos_token", self.eos)):
            if token is None or token in vocabulary:
                setattr(follower, name, token)
        backend = getattr(follower, "backend_tokenizer", None)
        if backend is None:
            return follower
        empty = json.loads(Tokenizer(models.BPE()).to_str())
        steps = Tokenizer.from_str(json.dumps(empty | self.preprocessing))
        backend.normalizer, backend.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
        if all(token in vocabulary for token in self.prefix):
            # A template cannot spell a token that holds a colon or a space, so each goes by a name.
            named = [
                {"id": f"prefix{place}", "ids": [vocabulary[token]], "tokens": [token]}
                for place, token in enumerate(self.prefix)
            ]
            template = [*(token["id"] for token in named), "$A"]
            backend.post_processor = processors.TemplateProcessing(template, special_tokens=named)
        return follower

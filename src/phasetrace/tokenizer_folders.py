"""Load a tokenizer from a folder or a hub repository that may hold no model."""

from contextlib import suppress
from pathlib import Path
from typing import Any


def pretrained_tokenizer(name: str, revision: str | None = None) -> Any:
    """Load a tokenizer, going by its tokenizer.json if there is no model's config beside it.

    Without a config, `AutoTokenizer` builds the class that the files name and ignores the steps in tokenizer.json.
    SmolLM2's files name GPT-2's class, for example, but split numbers differently.
    """
    import transformers

    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    automatic = transformers.AutoTokenizer.from_pretrained(name, **options)
    with suppress(OSError, ValueError):
        transformers.AutoConfig.from_pretrained(name, **options)
        return automatic
    if Path(name).is_dir() and not (Path(name) / "tokenizer.json").exists():
        return automatic
    with suppress(OSError, ValueError):
        return transformers.PreTrainedTokenizerFast.from_pretrained(name, **options, **automatic.special_tokens_map)
    return automatic

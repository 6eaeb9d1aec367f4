"""Whether a model is asked in its chat template. Having one does not settle that: Qwen's base models ship one."""

import math

from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.tokenizer_settings import declared_chat

_QUESTION, _ANSWER = "What is the capital of France?", "The capital of France is Paris."
# After that answer, a chat model all but surely ends its turn, and a base model has never seen the token that does.
_LEAST_CHANCE = 0.1


def asks_in_chat(lm: LM) -> bool:
    """The format of the model's stage, where a sweep or a training has set that, and otherwise its own."""
    if lm.uses_chat_template is None:
        lm.uses_chat_template = is_chat_model(lm)
    return lm.uses_chat_template


def is_chat_model(lm: LM) -> bool:
    declared = declared_chat(lm.tokenizer, tokens.eos_ids(lm.model, lm.tokenizer), lm.model.name_or_path or "")
    return _ends_its_turn(lm) if declared is None else declared


def _ends_its_turn(lm: LM) -> bool:
    """As a base model does that was fine-tuned in its template, and saved with the EOS that it had."""
    if all(weight.is_meta for weight in lm.model.parameters()) and not lm.offloaded_files:
        return False
    (turn,) = lm.renderer().choices([([{"role": "user", "content": _QUESTION}], _ANSWER)])
    ids = turn.ids + tokens.continuation(lm.tokenizer, template_of(lm.tokenizer).ending.closing)
    if lm.token_limit(len(ids)) < len(ids):
        return False
    (logprobs,) = lm.score_tokens([tokens.Tokens(ids, range(len(turn.ids), len(ids)))])
    return bool(logprobs.sum() > math.log(_LEAST_CHANCE))

"""Decide whether a model is a chat model. Having a chat template does not settle that: Qwen's base models ship one."""

import math

from phasetrace.models.lm import LM
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import template_of
from phasetrace.models.tokenization.tokenizer_settings import declares_chat_model

_QUESTION, _ANSWER = "What is the capital of France?", "The capital of France is Paris."
# After that answer, a chat model all but surely ends its turn, and a base model has never seen the token that does.
_MIN_END_PROBABILITY = 0.1


def needs_chat_template(lm: LM) -> bool:
    """Return whether to put questions to this model in its chat template.

    A sweep or a training may have decided that for a whole stage. Otherwise the model is tested once.
    """
    if lm.uses_chat_template is None:
        lm.uses_chat_template = is_chat_model(lm)
    return lm.uses_chat_template


def is_chat_model(lm: LM) -> bool:
    """Return whether this is a chat model: by its files and name if they tell, and otherwise by a trial answer."""
    declared = declares_chat_model(lm.tokenizer, tokens.eos_ids(lm.model, lm.tokenizer), lm.model.name_or_path or "")
    return _ends_its_turn(lm) if declared is None else declared


def _ends_its_turn(lm: LM) -> bool:
    """Return whether the model is likely to end its turn after a trial answer.

    This finds a base model that was fine-tuned in its chat template, but saved with its old EOS.
    """
    if all(weight.is_meta for weight in lm.model.parameters()) and not lm.offloaded_files:
        return False
    (turn,) = lm.renderer().choices([([{"role": "user", "content": _QUESTION}], _ANSWER)])
    ids = turn.ids + tokens.encode_continuation(lm.tokenizer, template_of(lm.tokenizer).turn_ending.after_answer)
    if lm.token_limit(len(ids)) < len(ids):
        return False
    (logprobs,) = lm.score_tokens([tokens.Tokens(ids, range(len(turn.ids), len(ids)))])
    return bool(logprobs.sum() > math.log(_MIN_END_PROBABILITY))

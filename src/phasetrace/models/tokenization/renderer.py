"""Encode prompts and training examples as token ids, and mark the positions that a loss scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

from phasetrace.console import plural
from phasetrace.data.chat_messages import Messages, Prompt, is_learned
from phasetrace.data.training_rows import Example, common_length
from phasetrace.errors import InputError, warn
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import ChatTemplate, TemplateOptions, Turn, template_of
from phasetrace.models.tokenization.tokens import Tokens


@dataclass(frozen=True)
class RenderedExample:
    """The token sequences of one example: those of its answer, and of its rejected answer if it is a preference pair.

    A conversation is one sequence, unless the chat template rewrites earlier turns. A later turn then needs its own.
    """

    chosen: list[Tokens]
    rejected: list[Tokens] | None = None

    @property
    def sequences(self) -> list[Tokens]:
        """The chosen sequences, followed by the rejected ones."""
        return [*self.chosen, *(self.rejected or ())]

    def first(self, count: int) -> "RenderedExample":
        """Return the example with every sequence cut after `count` tokens, less those with nothing left to score."""

        def cut(side: list[Tokens]) -> list[Tokens]:
            return [short for sequence in side if (short := sequence.first(count)).scored]

        return RenderedExample(cut(self.chosen), None if self.rejected is None else cut(self.rejected))

    @property
    def is_trainable(self) -> bool:
        """Whether there is something to learn: a scored answer, or for a pair two scored answers that differ."""
        return bool(self.chosen) and self.rejected != [] and self.rejected != self.chosen


class Renderer:
    """Encodes plain text and conversations for one tokenizer, with exactly one BOS and one closing EOS.

    If a sweep has given plain text another checkpoint's tokenizer settings, `plain` is the renderer that has those.
    """

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], plain: "Renderer | None" = None) -> None:
        self._tokenizer, self._stop_ids, self._plain = tokenizer, stop_ids, plain or self
        self._is_blank = cache(lambda token: not tokenizer.decode([token]).strip())

    def prompts(self, prompts: Sequence[Prompt], options: Sequence[TemplateOptions] = ()) -> list[list[int]]:
        """Return each prompt's ids, without trailing spaces, which belong to the answer's first token.

        `options` holds each prompt's keywords for the chat template.
        """
        plain = iter(self._plain._encode_prompts([prompt for prompt in prompts if isinstance(prompt, str)]))
        conversations = [
            self._template(prompt, keywords).prompt(prompt, keywords)
            for prompt, keywords in zip(prompts, options or [{}] * len(prompts), strict=True)
            if not isinstance(prompt, str)
        ]
        chat = iter(self._encode_prompts(conversations))
        return [next(plain if isinstance(prompt, str) else chat) for prompt in prompts]

    def answers(self, examples: Sequence[Example], *, score_prompts: bool = False) -> list[RenderedExample]:
        """Encode examples so that their answers are scored, each with its EOS. A text with no prompt is all answer.

        With `score_prompts`, all tokens are scored, and a conversation is one sequence, as of its last turn.
        """
        encoded = self._encode_examples(examples)
        if score_prompts:
            encoded = ([Tokens(last.ids, range(1, len(last.ids))) for last in sequences[-1:]] for sequences in encoded)
        return [RenderedExample(sequences) for sequences in encoded]

    def pairs(self, examples: Sequence[Example]) -> list[RenderedExample]:
        """Encode preference pairs so that the chosen and the rejected answer are scored after the same prompt."""
        all_rejected = self._encode_examples([replace(pair, completion=pair.rejected or "") for pair in examples])
        rendered = []
        for example, chosen, rejected in zip(examples, self._encode_examples(examples), all_rejected, strict=True):
            if self._as_plain_text(example):
                # A token may span the prompt and only one of the answers. Both must follow the same tokens.
                both = [*chosen, *rejected]
                start = max(1, min(*(side.scored[0] for side in both), common_length(both[0].ids, both[1].ids)))
                chosen, rejected = ([Tokens(side.ids, range(start, len(side.ids)))] for side in both)
            rendered.append(RenderedExample(chosen, rejected))
        return rendered

    def completions(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[Tokens]:
        """Encode each prompt with its completion as a sampler would have written it, with the token that ends it."""
        sequences = []
        for prompt, text in zip(prompts, completions, strict=True):
            if isinstance(prompt, str):
                sequences += self._plain._encode_plain([(prompt, text)])
            else:
                template = self._template(prompt, {})
                context = template.prompt(prompt, {})
                space = "" if context.endswith(" ") else template.space_before_answer
                turn = Turn(context, space + text + template.turn_ending.after_answer)
                sequences += map(self._ensure_eos, self._encode_turns([turn]))
        return sequences

    def choices(self, pairs: Sequence[tuple[Prompt, str]], options: Sequence[TemplateOptions] = ()) -> list[Tokens]:
        """Encode (prompt, choice) pairs so that the choice is scored, with no EOS. In plain text a space parts them."""
        turns = [
            Turn(prompt, choice if prompt[-1:].isspace() else f" {choice}")
            if isinstance(prompt, str)
            else Turn(self._template(prompt, keywords).text_before_answer(prompt, keywords), choice)
            for (prompt, choice), keywords in zip(pairs, options or [{}] * len(pairs), strict=True)
        ]
        return (self._plain if all(isinstance(prompt, str) for prompt, _ in pairs) else self)._encode_turns(turns)

    def _encode_examples(self, examples: Sequence[Example]) -> Iterator[list[Tokens]]:
        for start in range(0, len(examples), tokens.TEXTS_PER_BATCH):
            batch = examples[start : start + tokens.TEXTS_PER_BATCH]
            texts = [self._as_plain_text(example) for example in batch]
            dialogues = [[] if text else self._turns(example) for example, text in zip(batch, texts, strict=True)]
            plain = iter(self._plain._encode_plain(list(filter(None, texts))))
            chat = map(self._ensure_eos, self._encode_turns([turn for turns in dialogues for turn in turns]))
            for text, turns in zip(texts, dialogues, strict=True):
                yield [next(plain)] if text else _merge_turns(list(islice(chat, len(turns))))

    def _as_plain_text(self, example: Example) -> tuple[str | None, str] | None:
        """Return an example's prompt and answer, or None if it goes through the chat template."""
        if isinstance(example.completion, str):
            return None if example.prompt is None else str(example.prompt), example.completion
        if example.plain_prompt and not self._tokenizer.chat_template:
            return example.plain_prompt, example.completion[0]["content"]
        return None

    def _turns(self, example: Example) -> list[Turn]:
        """Return the assistant's turns in an example's completion. Those in its prompt are only context."""
        assert not isinstance(example.prompt, str) and not isinstance(example.completion, str)
        if not any(message["role"] in ("assistant", "function_call") for message in example.completion):
            raise InputError(f"A conversation has no assistant's message to learn from: {example.text()!r:.80}.")
        context = [message | {"weight": 0} if is_learned(message) else message for message in example.prompt or []]
        messages = [*context, *example.completion]
        return list(self._template(messages, example.options).turns(messages, example.options))

    def _template(self, messages: Messages, options: TemplateOptions) -> ChatTemplate:
        with_tools = bool(options.get("tools")) or any(message.get("tool_calls") for message in messages)
        return template_of(self._tokenizer, with_tools=with_tools)

    def _encode_turns(self, turns: Sequence[Turn]) -> list[Tokens]:
        """Encode turns so that each context keeps the very tokens that a sampler would be given."""
        contexts = list(dict.fromkeys(turn.context for turn in turns))
        context_ids, sequences = dict(zip(contexts, self._encode_prompts(contexts), strict=True)), []
        for turn, ids in zip(turns, self._encode([turn.context + turn.completion for turn in turns]), strict=True):
            start = context_ids[turn.context]
            if ids[: len(start)] != start or len(ids) == len(start):
                ids = start + self._encode_after(turn.context, turn.completion)
            sequences.append(Tokens(ids, range(len(start), len(ids))))
        return sequences

    def _encode_plain(self, pairs: Sequence[tuple[str | None, str]]) -> list[Tokens]:
        """Encode each prompt and its answer as one text. A token that spans both is scored."""
        # An answer's first token needs something before it to be predicted from.
        prompts = [
            self._tokenizer.convert_ids_to_tokens(self._start_id()) + prompt
            if prompt is not None and not prompt.strip(" ")
            else prompt
            for prompt, _ in pairs
        ]
        joined = self._encode([f"{prompt or ''}{answer}" for prompt, (_, answer) in zip(prompts, pairs, strict=True)])
        prompts_alone, sequences = iter(self._encode([prompt.rstrip(" ") for prompt in prompts if prompt])), []
        for prompt, (_, answer), ids in zip(prompts, pairs, joined, strict=True):
            start = common_length(prompt_ids := next(prompts_alone), ids) if prompt else 0
            if prompt and not start:
                # The first token has swallowed the prompt, as in Ans + wer, and nothing predicts a first token.
                ids, start = prompt_ids + self._encode_after(prompt, answer), len(prompt_ids)
            start = start if answer else len(ids)
            ids = ids if self._has_ended(ids[start:]) else [*ids, self._eos_id()]
            ids = [self._start_id(), *ids] if len(ids) == 1 else ids
            sequences.append(Tokens(ids, range(max(1, start), len(ids))))
        return sequences

    def _encode_after(self, prompt: str, answer: str) -> list[int]:
        """Encode an answer apart from its prompt, whose trailing spaces it takes over."""
        return tokens.encode_continuation(self._tokenizer, prompt[len(prompt.rstrip(" ")) :] + answer)

    def _encode_prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return [ids or [self._start_id()] for ids in self._encode([prompt.rstrip(" ") for prompt in prompts])]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return tokens.encode(self._tokenizer, texts, None) if texts else []

    def _ensure_eos(self, turn: Tokens) -> Tokens:
        """Add an EOS to a turn that the chat template ends with nothing that a sampler would stop at."""
        if self._has_ended(turn.ids[len(turn.ids) - len(turn.scored) :]):
            return turn
        return Tokens([*turn.ids, self._eos_id()], range(len(turn.ids) - len(turn.scored), len(turn.ids) + 1))

    def _has_ended(self, answer: list[int]) -> bool:
        # A text that has been through a chat template may have a line break after its EOS.
        tail = answer[-2:] if answer and self._is_blank(answer[-1]) else answer[-1:]
        return any(token in self._stop_ids for token in tail)

    def _eos_id(self) -> int:
        if not self._stop_ids:
            raise InputError("The model declares no EOS token, so it cannot learn to stop. Set tokenizer.eos_token.")
        return self._stop_ids[0]

    def _start_id(self) -> int:
        """Return the token that stands in for an empty prompt: the BOS, or else the EOS."""
        return self._eos_id() if self._tokenizer.bos_token_id is None else int(self._tokenizer.bos_token_id)


def _merge_turns(turns: list[Tokens]) -> list[Tokens]:
    """Merge a turn into the next one wherever that one starts with the same tokens, so that one pass scores both."""
    merged: list[Tokens] = []
    for turn in turns:
        if merged and turn.ids[: min(len(merged[-1].ids), turn.scored[0])] == merged[-1].ids:
            turn = Tokens(turn.ids, [*merged.pop().scored, *turn.scored])
        merged.append(turn)
    return merged


def truncate_examples(rows: Sequence[RenderedExample], limit: int, source: str) -> dict[int, RenderedExample]:
    """Cut examples at `limit` tokens, with no EOS added, and return by index those that still have something to learn.

    Warnings count the rows of `source` that were cut or dropped.
    """
    kept = {index: cut for index, row in enumerate(rows) if (cut := row.first(limit)).is_trainable}
    if unweighted := sum(not row.chosen for row in rows):
        warn(f"{plural(unweighted, 'row')} of {source} left out, since every answer has a weight of 0.")
    if not kept:
        raise InputError(f"No row of {source} has an answer of its own within {limit:,} tokens. Raise max_tokens.")
    if shortened := sum(any(len(sequence.ids) > limit for sequence in row.sequences) for row in rows):
        warn(f"{shortened:,} of {plural(len(rows), 'row')} of {source} cut at {limit:,} tokens.")
    if dropped := len(rows) - len(kept) - unweighted:
        reason = "the answer does not begin" if rows[0].rejected is None else "the answers do not differ"
        warn(f"{plural(dropped, 'row')} of {source} left out, since {reason} within {limit:,} tokens.")
    return kept

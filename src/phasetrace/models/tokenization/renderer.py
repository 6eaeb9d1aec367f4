"""Examples and prompts to token ids, with the positions that a loss scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

from phasetrace.console import counted
from phasetrace.data.messages import Messages, Prompt, is_learned
from phasetrace.data.row_shapes import Example, common_length
from phasetrace.errors import InputError, warn
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import ChatTemplate, Options, Turn, template_of
from phasetrace.models.tokenization.tokens import Tokens

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Rendered:
    """One row's sequences, and those of its rejected answer if it is a pair.

    A conversation is one sequence, unless the template rewrites earlier turns. A later turn then needs its own.
    """

    chosen: list[Tokens]
    rejected: list[Tokens] | None = None

    @property
    def sequences(self) -> list[Tokens]:
        return [*self.chosen, *(self.rejected or ())]

    def first(self, count: int) -> "Rendered":
        """Without the sequences in which nothing is then left to score."""

        def cut(side: list[Tokens]) -> list[Tokens]:
            return [short for one in side if (short := one.first(count)).scored]

        return Rendered(cut(self.chosen), None if self.rejected is None else cut(self.rejected))

    @property
    def teaches(self) -> bool:
        return bool(self.chosen) and self.rejected != [] and self.rejected != self.chosen


class Renderer:
    """`plain` renders plain text instead, where a sweep has made that follow another checkpoint's tokenizer."""

    def __init__(self, tokenizer: Any, stop_ids: Sequence[int], plain: "Renderer | None" = None) -> None:
        self._tokenizer, self._stop_ids, self._plain = tokenizer, stop_ids, plain or self
        self._is_blank = cache(lambda token: not tokenizer.decode([token]).strip())

    def prompts(self, prompts: Sequence[Prompt], options: Sequence[Options] = ()) -> list[list[int]]:
        """Without trailing spaces, which belong to the answer's first token. `options` go to the chat template."""
        texts = [
            one if isinstance(one, str) else self._template(one, own).prompt(one, own)
            for one, own in zip(prompts, options or [{}] * len(prompts), strict=True)
        ]
        are_plain = [isinstance(one, str) for one in prompts]
        plain = iter(self._plain._starts([text for text, is_plain in zip(texts, are_plain, strict=True) if is_plain]))
        chat = iter(self._starts([text for text, is_plain in zip(texts, are_plain, strict=True) if not is_plain]))
        return [next(plain if is_plain else chat) for is_plain in are_plain]

    def answers(self, examples: Sequence[Example], *, score_prompts: bool = False) -> list[Rendered]:
        """A plain text is all answer, and ends in one EOS, which is scored.

        With `score_prompts`, each row is one sequence: a conversation as it stands at the end of its last turn.
        """
        found = [Rendered(one) for one in self._sequences(examples)]
        if not score_prompts:
            return found
        return [Rendered([Tokens(one.ids, range(1, len(one.ids))) for one in row.chosen[-1:]]) for row in found]

    def pairs(self, examples: Sequence[Example]) -> list[Rendered]:
        others = self._sequences([replace(example, completion=example.rejected or "") for example in examples])
        found = []
        for example, chosen, rejected in zip(examples, self._sequences(examples), others, strict=True):
            if self._as_text(example):
                # A token may span the prompt and only one of the answers. Both must follow the same tokens.
                both = [*chosen, *rejected]
                start = max(1, min(*(one.scored[0] for one in both), common_length(both[0].ids, both[1].ids)))
                chosen, rejected = ([Tokens(one.ids, range(start, len(one.ids)))] for one in both)
            found.append(Rendered(chosen, rejected))
        return found

    def completions(self, prompts: Sequence[Prompt], completions: Sequence[str]) -> list[Tokens]:
        """Each prompt, and its completion as a sampler would have written it, with the token that ends it."""
        found = []
        for prompt, text in zip(prompts, completions, strict=True):
            if isinstance(prompt, str):
                found += self._plain._texts([(prompt, text)])
            else:
                template = self._template(prompt, {})
                context = template.prompt(prompt, {})
                written = template.space_before_words * (not context.endswith(" ")) + text + template.ending.closing
                found += map(self._closed, self._continued([Turn(context, written)]))
        return found

    def choices(self, pairs: Sequence[tuple[Prompt, str]], options: Sequence[Options] = ()) -> list[Tokens]:
        """A prompt's own tokens and then a choice's, with no EOS. In plain text, one space stands between them."""
        turns = [
            Turn(one, " " * (not one[-1:].isspace()) + choice)
            if isinstance(one, str)
            else Turn(self._template(one, own).before_words(one, own), choice)
            for (one, choice), own in zip(pairs, options or [{}] * len(pairs), strict=True)
        ]
        return (self._plain if all(isinstance(one, str) for one, _ in pairs) else self)._continued(turns)

    def _sequences(self, examples: Sequence[Example]) -> Iterator[list[Tokens]]:
        for start in range(0, len(examples), _ROWS_AT_ONCE):
            part = examples[start : start + _ROWS_AT_ONCE]
            texts = [self._as_text(example) for example in part]
            turns = [[] if text else self._turns(example) for example, text in zip(part, texts, strict=True)]
            plain = iter(self._plain._texts(list(filter(None, texts))))
            chat = map(self._closed, self._continued([turn for own in turns for turn in own]))
            for text, own in zip(texts, turns, strict=True):
                yield [next(plain)] if text else _joined(list(islice(chat, len(own))))

    def _as_text(self, example: Example) -> tuple[str | None, str] | None:
        """Its prompt and its answer, unless it goes through the chat template."""
        if isinstance(example.completion, str):
            return None if example.prompt is None else str(example.prompt), example.completion
        if example.plain_prompt and not self._tokenizer.chat_template:
            return example.plain_prompt, example.completion[0]["content"]
        return None

    def _turns(self, example: Example) -> list[Turn]:
        assert not isinstance(example.prompt, str) and not isinstance(example.completion, str)
        if not any(message["role"] in ("assistant", "function_call") for message in example.completion):
            raise InputError(f"A conversation has no assistant's message to learn from: {example.text()!r:.80}.")
        given = [one | {"weight": 0} if is_learned(one) else one for one in example.prompt or []]
        messages = [*given, *example.completion]
        return list(self._template(messages, example.options).turns(messages, example.options))

    def _template(self, messages: Messages, options: Options) -> ChatTemplate:
        with_tools = bool(options.get("tools")) or any(message.get("tool_calls") for message in messages)
        return template_of(self._tokenizer, with_tools=with_tools)

    def _continued(self, turns: Sequence[Turn]) -> list[Tokens]:
        """The context keeps the very tokens that a sampler would be given."""
        distinct = list(dict.fromkeys(turn.context for turn in turns))
        starts, found = dict(zip(distinct, self._starts(distinct), strict=True)), []
        for turn, whole in zip(turns, self._encode([turn.context + turn.written for turn in turns]), strict=True):
            start = starts[turn.context]
            if whole[: len(start)] != start or len(whole) == len(start):
                rest = turn.context[len(turn.context.rstrip(" ")) :] + turn.written
                whole = start + tokens.continuation(self._tokenizer, rest)
            found.append(Tokens(whole, range(len(start), len(whole))))
        return found

    def _closed(self, turn: Tokens) -> Tokens:
        """With an EOS, if the template ends a turn with nothing that a sampler would stop at."""
        if self._has_ended(turn.ids[len(turn.ids) - len(turn.scored) :]):
            return turn
        return Tokens([*turn.ids, self._eos()], range(len(turn.ids) - len(turn.scored), len(turn.ids) + 1))

    def _texts(self, pairs: Sequence[tuple[str | None, str]]) -> list[Tokens]:
        """Each prompt and its answer are encoded as one text, and a token that spans both is scored."""
        # An answer's first token needs something before it to be predicted from.
        prompts = [
            self._tokenizer.convert_ids_to_tokens(self._start()[0]) + one
            if one is not None and not one.strip(" ")
            else one
            for one, _ in pairs
        ]
        wholes = self._encode([f"{prompt or ''}{answer}" for prompt, (_, answer) in zip(prompts, pairs, strict=True)])
        before, found = iter(self._encode([one.rstrip(" ") for one in prompts if one])), []
        for prompt, (_, answer), ids in zip(prompts, pairs, wholes, strict=True):
            start = common_length(own := next(before), ids) if prompt else 0
            if prompt and not start:
                # The first token has swallowed the prompt, as in Ans + wer, and nothing predicts a first token.
                rest = prompt[len(prompt.rstrip(" ")) :] + answer
                ids, start = own + tokens.continuation(self._tokenizer, rest), len(own)
            start = start if answer else len(ids)
            ids = ids if self._has_ended(ids[start:]) else [*ids, self._eos()]
            ids = self._start() + ids if len(ids) == 1 else ids
            found.append(Tokens(ids, range(max(1, start), len(ids))))
        return found

    def _has_ended(self, answer: list[int]) -> bool:
        """A text that has been through a template may have a line break after its EOS."""
        tail = answer[-2:] if answer and self._is_blank(answer[-1]) else answer[-1:]
        return any(token in self._stop_ids for token in tail)

    def _eos(self) -> int:
        if not self._stop_ids:
            raise InputError("The model declares no EOS token, so it cannot learn to stop. Set tokenizer.eos_token.")
        return self._stop_ids[0]

    def _start(self) -> list[int]:
        return [self._eos() if self._tokenizer.bos_token_id is None else self._tokenizer.bos_token_id]

    def _starts(self, prompts: Sequence[str]) -> list[list[int]]:
        return [ids or self._start() for ids in self._encode([text.rstrip(" ") for text in prompts])]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return tokens.encode(self._tokenizer, texts, None) if texts else []


def _joined(turns: list[Tokens]) -> list[Tokens]:
    """A turn whose context holds an earlier turn's very tokens scores that one too."""
    found: list[Tokens] = []
    for turn in turns:
        if found and turn.ids[: min(len(found[-1].ids), turn.scored[0])] == found[-1].ids:
            turn = Tokens(turn.ids, [*found.pop().scored, *turn.scored])
        found.append(turn)
    return found


def within(rows: Sequence[Rendered], limit: int, source: str) -> dict[int, Rendered]:
    """The rows by their places, cut at `limit` tokens with no EOS added. One with nothing left to score is dropped."""
    kept = {place: cut for place, row in enumerate(rows) if (cut := row.first(limit)).teaches}
    if unweighted := sum(not row.chosen for row in rows):
        warn(f"{counted(unweighted, 'row')} of {source} left out, since every answer has a weight of 0.")
    if not kept:
        raise InputError(f"No row of {source} has an answer of its own within {limit:,} tokens. Raise max_tokens.")
    if shortened := sum(any(len(one.ids) > limit for one in row.sequences) for row in rows):
        warn(f"{shortened:,} of {counted(len(rows), 'row')} of {source} cut at {limit:,} tokens.")
    if dropped := len(rows) - len(kept) - unweighted:
        reason = "the answer does not begin" if rows[0].rejected is None else "the answers do not differ"
        warn(f"{counted(dropped, 'row')} of {source} left out, since {reason} within {limit:,} tokens.")
    return kept

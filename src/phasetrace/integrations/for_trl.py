"""Any task for TRL's GRPOTrainer and RLOOTrainer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.errors import InputError
from phasetrace.grading.reasoning import CLOSING
from phasetrace.integrations.handover import Handover
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.models.tokenization.detokenizer import Detokenizer
from phasetrace.models.tokenization.renderer import Renderer
from phasetrace.models.tokenization.tokenizer_settings import declared_chat
from phasetrace.tasks.problem import Problem


@dataclass(eq=False)
class ForTRL(Handover):
    """`train` and `test` are data sets, and `reward_function` grades their rows as our own loop would.

    `size` is the number of training rows: by default all, or 10,000 of an endless task.
    """

    tokenizer: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise InputError(f"ForTRL needs the model's tokenizer; not {tokenizer!r:.60}.")
        # TRL also stops at the generation config's EOS tokens, which the tokenizer knows only as special ones.
        special = {at for at, token in tokenizer.added_tokens_decoder.items() if token.special}
        tags = {at for at in special if CLOSING.match(text := tokenizer.decode([at])) or text == "</answer>"}
        self._ends = special - tags - {tokenizer.bos_token_id, tokenizer.unk_token_id}
        self._ends |= {tokenizer.eos_token_id, *turn_ends(tokenizer)}
        # Without the model's generation config, only a template that ends a turn with TRL's own EOS shows a chat model.
        self._chat = bool(declared_chat(tokenizer, [tokenizer.eos_token_id], tokenizer.name_or_path))

    @property
    def train(self) -> Any:
        return self._dataset("train")

    @property
    def test(self) -> Any:
        return self._dataset("test")

    def reward_function(self, completion_ids: Sequence[list[int]], problem: Sequence[str], **_: Any) -> list[float]:
        """From the ids, since TRL's text does not say whether an answer was cut off."""
        reader, found = Detokenizer(self.tokenizer), []
        for name, ids in zip(problem, completion_ids, strict=True):
            asked = self._posed(self._problem(name))
            (prompt,) = Renderer(self.tokenizer, [self.tokenizer.eos_token_id]).prompts([asked.prompt])
            ended = bool(ids) and ids[-1] in self._ends
            text = reader.text(prompt, ids[: len(ids) - ended])
            found.append(self._score(asked, text, ended, reader.opening(prompt)))
        return found

    def _posed(self, problem: Problem) -> Problem:
        return problem._in_chat() if self._chat else problem

    def _plain(self, prompt: str) -> str:
        """The text from which TRL's plain call of the tokenizer gets the ids that our measures use."""
        (ours,) = tokens.encode(self.tokenizer, [text := prompt.rstrip(" ")], None)
        for spelling in (text, text.removeprefix(self.tokenizer.bos_token or "")):
            if self.tokenizer(spelling)["input_ids"] == ours:
                return spelling
        raise InputError("This tokenizer ends every text with a special token, so TRL would end each prompt with one.")

    def _dataset(self, split: str) -> Any:
        import datasets

        named = [(name, self._posed(one)) for name, one in self._named(split)]
        return datasets.Dataset.from_dict(
            {
                "prompt": [self._plain(one.prompt) if isinstance(one.prompt, str) else one.prompt for _, one in named],
                "answer": [str(one.answer) for _, one in named],
                "problem": [name for name, _ in named],
            }
        )

"""Give any task to TRL's GRPOTrainer or RLOOTrainer, as data sets and a reward function."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from phasetrace.errors import InputError
from phasetrace.grading.reasoning import CLOSING_TAG
from phasetrace.integrations.task_adapter import TaskAdapter
from phasetrace.models.tokenization import tokens
from phasetrace.models.tokenization.chat_template import turn_ends
from phasetrace.models.tokenization.detokenizer import Detokenizer
from phasetrace.models.tokenization.renderer import Renderer
from phasetrace.models.tokenization.tokenizer_settings import declares_chat_model
from phasetrace.tasks.problem import Problem


@dataclass(eq=False)
class ForTRL(TaskAdapter):
    """A task in the form that TRL takes: the data sets `train` and `test`, and a `reward_function` for their rows.

    Args:
        task: The `Task` whose problems the model answers.
        tokenizer: The model's tokenizer.
        size: The number of training rows. The default is all of them, or 10,000 of an endless task.
        reward: `"answer"` rewards a right final answer, and `"trace"` right steps as well.
        seed: Chooses and orders the training rows.
    """

    tokenizer: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        tokenizer = self.tokenizer
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise InputError(f"ForTRL needs the model's tokenizer; not {tokenizer!r:.60}.")
        # TRL also stops at the generation config's EOS tokens, which the tokenizer knows only as special ones.
        special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        tags = {
            token for token in special if CLOSING_TAG.match(text := tokenizer.decode([token])) or text == "</answer>"
        }
        self._end_ids = special - tags - {tokenizer.bos_token_id, tokenizer.unk_token_id}
        self._end_ids |= {tokenizer.eos_token_id, *turn_ends(tokenizer)}
        # Without the model's generation config, only a template that ends a turn with TRL's own EOS shows a chat model.
        self._is_chat = bool(declares_chat_model(tokenizer, [tokenizer.eos_token_id], tokenizer.name_or_path))

    @property
    def train(self) -> Any:
        """The training problems, as a `datasets.Dataset` with the columns `prompt`, `answer` and `problem`."""
        return self._dataset("train")

    @property
    def test(self) -> Any:
        """The test problems, with the same columns. None of them is in `train`."""
        return self._dataset("test")

    def reward_function(self, completion_ids: Sequence[list[int]], problem: Sequence[str], **_: Any) -> list[float]:
        """Return 1 for each right completion and 0 for the others, as phasetrace's own loop would. TRL calls this.

        Args:
            completion_ids: The token ids of each completion. TRL's text would not show whether it was cut off.
            problem: The `problem` column of each completion's row.
        """
        detokenizer, rewards = Detokenizer(self.tokenizer), []
        for row_id, ids in zip(problem, completion_ids, strict=True):
            asked = self._as_asked(self._find_problem(row_id))
            (prompt,) = Renderer(self.tokenizer, [self.tokenizer.eos_token_id]).prompts([asked.prompt])
            finished = bool(ids) and ids[-1] in self._end_ids
            text = detokenizer.text(prompt, ids[:-1] if finished else ids)
            rewards.append(self._reward_for(asked, text, finished, detokenizer.opening(prompt)))
        return rewards

    def _as_asked(self, problem: Problem) -> Problem:
        return problem.with_chat_prompt() if self._is_chat else problem

    def _prompt_for_trl(self, problem: Problem) -> Any:
        """Return a problem's messages, or the text from which TRL's call of the tokenizer gets phasetrace's ids."""
        if not isinstance(prompt := self._as_asked(problem).prompt, str):
            return prompt
        (expected,) = tokens.encode(self.tokenizer, [text := prompt.rstrip(" ")], None)
        for spelling in (text, text.removeprefix(self.tokenizer.bos_token or "")):
            if self.tokenizer(spelling)["input_ids"] == expected:
                return spelling
        raise InputError("This tokenizer ends every text with a special token, so TRL would end each prompt with one.")

    def _dataset(self, split: str) -> Any:
        import datasets

        problems = self._problems_by_id(split)
        prompts = [self._prompt_for_trl(problem) for problem in problems.values()]
        answers = [str(problem.answer) for problem in problems.values()]
        return datasets.Dataset.from_dict({"prompt": prompts, "answer": answers, "problem": list(problems)})

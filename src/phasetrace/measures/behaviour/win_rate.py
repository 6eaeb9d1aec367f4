"""How often a judge prefers one model's answers to another's."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import counted, log
from phasetrace.data.examples import name_of, records_of
from phasetrace.data.messages import Prompt, spoken
from phasetrace.data.records import Record
from phasetrace.data.row_shapes import COLUMNS, Example, example_of
from phasetrace.errors import InputError, PhasetraceError, warn
from phasetrace.grading.reasoning import after_reasoning
from phasetrace.measures.behaviour.answers import reasoning_room
from phasetrace.models.device_memory import release_memory
from phasetrace.models.judges import Judge
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.chat_detection import asks_in_chat
from phasetrace.models.tokenization.detokenizer import StopStrings
from phasetrace.runs.records import BY_MODEL, METHOD, Measurement, Row, digest
from phasetrace.runs.records import COLUMNS as ROW_COLUMNS
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.means import share_estimate

_USUAL_LIMIT = 2048


@dataclass(frozen=True)
class _Answer:
    """What the judge is shown. `is_cut` says that it did not end."""

    text: str
    is_cut: bool = False

    @classmethod
    def of(cls, completion: str, is_cut: bool = False) -> "_Answer":
        return cls((after_reasoning(completion) or "").strip(), is_cut)

    def beside(self, other: "_Answer") -> str:
        """No longer than an answer that was cut off, which would otherwise lose for what a limit took from it."""
        return self.text[: len(other.text)] if other.is_cut and other.text else self.text


@dataclass(eq=False)
class WinRate(ValidatedSettings):
    """A model's greedy answers against those of `against`: a file of outputs, or a model, which needs `prompts`.

    The judge sees each pair in both orders, without its reasoning. `of_outputs` scores a file in place of a model.
    """

    against: Any
    judge: Any = field(repr=False)
    _: KW_ONLY
    prompts: Any = None
    limit: Count | None = None
    max_new_tokens: Count | None = None
    name: str = "win-rate"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.judge = self.judge if isinstance(self.judge, Judge) else Judge(self.judge)
        for name in (self.against, self.prompts):
            if str(name).endswith((".json", ".jsonl", ".csv", ".parquet", ".gz")) and not is_outputs(name):
                raise InputError(f"There is no file {name}.")
        given = _outputs(self.against) if is_outputs(self.against) else None
        self._baseline = None if given is None else _answers_in(given)
        if self._baseline is None and self.prompts is None:
            raise InputError(f"To compare with the model {self.against}, name a file of prompts with --data.")
        asked = given if self.prompts is None else _outputs(self.prompts, answered=False)
        assert asked is not None
        self._asked = [one for key, one in asked.items() if self._baseline is None or key in self._baseline][
            : self.limit
        ]
        if not self._asked:
            raise InputError(f"{name_of(self.against)} answers none of these prompts.")

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        inputs.once_saved(self.judge._keep_in)
        if is_outputs(self.against):
            against = digest([(self._baseline or {})[_request(one)].text for one in self._asked])
        else:
            against = locate(one_checkpoint(self.against), LoadOptions()).weights().fingerprint
        asked = {"prompts": digest(list(map(_request, self._asked))), "problems": len(self._asked)}
        settings = {"against": against, "judge": self.judge.describe(), "max_new_tokens": self.max_new_tokens}
        return {**settings, **asked, **METHOD, **BY_MODEL}

    def __call__(self, lm: LM) -> Measurement:
        if self._baseline is None:
            log.info("  Answering with %s.", getattr(self.against, "address", self.against))
            self._baseline = self._answered(LM.load(self.against, device=str(lm.model.device)))
            release_memory()
        result = self._judged(self._answered(lm))
        result.details["chat"] = asks_in_chat(lm)
        return result

    def of_outputs(self, source: Any) -> list[Row]:
        """The rows for a file of outputs, which are paired with the baseline's by their requests."""
        if self._baseline is None:
            self._baseline = self._answered(LM.load(self.against))
        result = self._judged(_answers_in(_outputs(source)))
        for note in result.notes:
            warn(note)
        labels = {"checkpoint": name_of(source), "measure": self.name}
        return [dict.fromkeys(ROW_COLUMNS) | labels | row for row in result.rows]

    def _answered(self, lm: LM) -> dict[str, _Answer]:
        """A request that is longer than the model's context has no answer."""
        chat = asks_in_chat(lm)
        prompts = [_posed(one, chat, bool(lm.tokenizer.chat_template)) for one in self._asked]
        ids = lm.renderer().prompts(prompts, [one.options for one in self._asked])
        limit = self.max_new_tokens or _USUAL_LIMIT + (reasoning_room(lm) if chat else 0)
        groups = lm.sample_from_ids(
            ids, 1, 0, limit, 0, stop=StopStrings(() if chat else ["\n### "], after_reasoning=True)
        )
        return {
            _request(one): _Answer.of(text.opening + text, not text.finished)
            for one, prompt, (text,) in zip(self._asked, ids, groups, strict=True)
            if lm.token_limit(len(prompt)) == len(prompt)
        }

    def _judged(self, ours: Mapping[str, _Answer]) -> Measurement:
        theirs = self._baseline or {}
        shared = [key for one in self._asked if (key := _request(one)) in ours and key in theirs]
        if not shared:
            raise InputError("The two sides have no request in common that both could answer.")
        cases = [(key, ours[key].beside(theirs[key]), theirs[key].beside(ours[key])) for key in shared]
        differing = [at for at, (_, first, second) in enumerate(cases) if first != second]
        verdicts, places = self.judge._in_both_orders([cases[at] for at in differing]) if differing else ([], [])
        wins = np.full(len(cases), 0.5)
        wins[differing] = np.array(verdicts, float)
        judged = ~np.isnan(wins)
        if differing and not judged[differing].any():
            raise PhasetraceError(
                "The judge gave no verdict: its replies name neither A nor B, or no pair fits its context."
            )
        # A row for each pair: whether the first place won with our answer there, and with the baseline's there.
        seen = np.array(places, float).reshape(-1, 2)[judged[differing]]
        cut = np.array([[ours[key].is_cut, theirs[key].is_cut] for key in shared])
        longer = np.array([np.sign(len(first) - len(second)) for _, first, second in cases])
        shares = {
            "win_rate": wins[judged],
            "first_place_wins": seen.mean(axis=1),
            "orders_agree": seen.sum(axis=1) == 1,
            "longer_wins": (0.5 + longer * (wins - 0.5))[judged & (longer != 0)],
            "unjudged": ~judged,
            **({"truncated": cut[:, 0], "baseline_truncated": cut[:, 1]} if cut.any() else {}),
        }
        result = Measurement(details={"kind": "win rate", "against": name_of(self.against), "truncations": {}})
        result.rows = [
            {"variant": "judged", "metric": metric, **share_estimate(values, np.ones(len(values)))}
            for metric, values in shares.items()
            if len(values)
        ]
        result.samples = [
            {
                "variant": "judged",
                "problem": at,
                "prompt": request,
                "completion": first,
                "answer": second,
                "correct": wins[at],
                "finished": not cut[at, 0],
            }
            for at, (request, first, second) in enumerate(cases)
            if judged[at]
        ]
        result.notes = _notes(
            result.rows, len(self._asked) - len(shared), int((~judged).sum()), self.judge.kind == "endpoint"
        )
        if count := int(cut.any(axis=1).sum()):
            result.notes.append(
                f"In {counted(count, 'pair')}, an answer was cut off, and the other was cut to its length for the "
                "judge. Raise max_new_tokens to judge them whole, if the model's context has room."
            )
        return result


def is_outputs(source: Any) -> bool:
    """A file or rows, as opposed to a model."""
    return isinstance(source, list) or (isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file())


def _notes(rows: Sequence[Row], unmatched: int, unjudged: int, by_votes: bool) -> list[str]:
    notes = [f"{counted(unmatched, 'request')} left out, with no answer from one side."] * bool(unmatched)
    notes += [f"{counted(unjudged, 'pair')} left out, with no verdict in one order or both."] * bool(unjudged)
    for row in rows:
        if by_votes and row["metric"] == "first_place_wins" and not row["low"] <= 0.5 <= row["high"]:
            notes.append(
                f"The judge chooses the first place {row['value']:.0%} of the time, whichever answer is there. "
                "A pair that it judges by place alone counts as a tie, which pulls the win rate towards 50%."
            )
    return notes


def _outputs(source: Any, *, answered: bool = True) -> dict[str, Example]:
    found: dict[str, Example] = {}
    repeats = 0
    for record in records_of(source, list(COLUMNS), None, None, "testing"):
        row = record.value if isinstance(record.value, dict) else {"prompt": record.value}
        asked = {} if "instruction" in row else {"prompt": row.get("prompt", row.get("question"))}
        blank = {} if answered else {"output": "", "completion": "", **asked}
        example = example_of(Record(record.source, record.place, {**row, **blank}))
        if example.prompt is None:
            raise InputError(
                f"{record.where}: a row needs an instruction with its output, or a prompt with its completion."
            )
        repeats += found.setdefault(_request(example), example) is not example
    if repeats:
        warn(f"{counted(repeats, 'request')} repeated in {name_of(source)}. The first answer to each is used.")
    return found


def _request(example: Example) -> str:
    return (example.prompt if isinstance(example.prompt, str) else spoken(example.prompt or [])).strip()


def _answers_in(outputs: Mapping[str, Example]) -> dict[str, _Answer]:
    return {
        request: _Answer.of(one.completion if isinstance(one.completion, str) else spoken(one.completion))
        for request, one in outputs.items()
    }


def _posed(example: Example, chat: bool, has_template: bool) -> Prompt:
    if isinstance(example.prompt, str):
        return [{"role": "user", "content": example.prompt}] if chat else example.prompt
    if not chat and (example.plain_prompt or not has_template):
        return example.plain_prompt or f"### Instruction:\n{_request(example)}\n\n### Response:\n"
    return example.prompt or ""

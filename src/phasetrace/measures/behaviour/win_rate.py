"""`WinRate`: how often a judge prefers one model's answers to another's."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from phasetrace import keys
from phasetrace.checkpoints.load_options import LoadOptions
from phasetrace.checkpoints.model_files import locate
from phasetrace.checkpoints.series import one_checkpoint
from phasetrace.console import log, plural
from phasetrace.data.chat_messages import Prompt, plain_text
from phasetrace.data.records import Record
from phasetrace.data.sources import name_of, records_of
from phasetrace.data.training_rows import COLUMNS, Example, example_of
from phasetrace.errors import InputError, PhasetraceError, warn
from phasetrace.grading.reasoning import after_reasoning
from phasetrace.measures.behaviour.answers import reasoning_tokens
from phasetrace.models.device_memory import release_memory
from phasetrace.models.judges import Judge
from phasetrace.models.lm import LM
from phasetrace.models.tokenization.chat_detection import needs_chat_template
from phasetrace.models.tokenization.detokenizer import StopStrings
from phasetrace.runs import records
from phasetrace.runs.storage.inputs import Inputs
from phasetrace.settings import Count, ValidatedSettings
from phasetrace.stats.mean_intervals import share_estimate

_DEFAULT_MAX_NEW_TOKENS = 2048


class _Answer:
    """The part of a completion that the judge sees, which follows any reasoning. `is_cut` says that it did not end."""

    def __init__(self, completion: str, is_cut: bool = False) -> None:
        self.text, self.is_cut = (after_reasoning(completion) or "").strip(), is_cut

    def shown_against(self, other: "_Answer") -> str:
        """Return its text, shortened to the other's if that was cut off and would otherwise lose to the limit."""
        return self.text[: len(other.text)] if other.is_cut and other.text else self.text


@dataclass(eq=False)
class WinRate(ValidatedSettings):
    """Measures how often a judge prefers a model's greedy answers to those of a baseline.

    The judge sees each pair in both orders, without its reasoning. docs/methods/behaviour.md lists the metrics.

    Args:
        against: The baseline: a file or list of outputs, or a model.
        judge: A `Judge`, or what `Judge` takes: a language model, a reward model or an endpoint's URL.
        prompts: A file or list of prompts. It is needed if the baseline is a model, and otherwise defaults to its own.
        limit: Ask only this many of the first prompts.
        max_new_tokens: The most tokens of an answer: by default 2,048, and 4,096 more for a reasoning model.
        name: What its rows are called in a run.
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
            if str(name).endswith((".json", ".jsonl", ".csv", ".parquet", ".gz")) and not _is_table(name):
                raise InputError(f"There is no file {name}.")
        if not _is_table(self.against) and self.prompts is None:
            raise InputError(f"To compare with the model {self.against}, name a file of prompts with --data.")
        outputs = _read_examples(self.against) if _is_table(self.against) else {}
        # A model's answers are filled in when they are first needed.
        self._baseline = _answers_in(outputs)
        examples = outputs if self.prompts is None else _read_examples(self.prompts, answered=False)
        requests = [request for request in examples if request in outputs or not _is_table(self.against)]
        self._examples = {request: examples[request] for request in requests[: self.limit]}
        if not self._examples:
            raise InputError(f"{name_of(self.against)} answers none of these prompts.")

    def prepare(self, inputs: Inputs) -> Mapping[str, Any]:
        """Return the settings of the series. The judge's verdicts are cached in the run that `inputs` belongs to."""
        inputs.after_save(self.judge.cache_verdicts_in)
        if _is_table(self.against):
            against = records.digest([self._baseline[request].text for request in self._examples])
        else:
            against = locate(one_checkpoint(self.against), LoadOptions()).weights().fingerprint
        prompts = {"prompts": records.digest(list(self._examples)), "problems": len(self._examples)}
        settings = {"against": against, "judge": self.judge.describe(), "max_new_tokens": self.max_new_tokens}
        return {**settings, **prompts, **records.METHOD, **records.BY_MODEL}

    def __call__(self, lm: LM) -> records.Measurement:
        """Measure a model."""
        self._answer_with_baseline(str(lm.model.device))
        result = self._judge(self._generate(lm))
        result.details["chat"] = needs_chat_template(lm)
        return result

    def of_outputs(self, source: Any) -> list[records.Row]:
        """Judge outputs that were generated elsewhere, in place of a model's.

        Args:
            source: A file or list of outputs, which are paired with the baseline's by their requests.

        Returns:
            The rows, with the same columns as a run's.
        """
        self._answer_with_baseline("auto")
        result = self._judge(_answers_in(_read_examples(source)))
        for note in result.notes:
            warn(note)
        labels = {"checkpoint": name_of(source), "measure": self.name}
        return [dict.fromkeys(records.COLUMNS) | labels | row for row in result.rows]

    def _answer_with_baseline(self, device: str) -> None:
        if not self._baseline:
            log.info("  Answering with %s.", one_checkpoint(self.against).address)
            self._baseline = self._generate(LM.load(self.against, device=device))
            release_memory()

    def _generate(self, lm: LM) -> dict[str, _Answer]:
        """Return a model's answer to each request that fits its context."""
        in_chat, examples = needs_chat_template(lm), self._examples.values()
        prompts = [_prompt_for(example, in_chat, bool(lm.tokenizer.chat_template)) for example in examples]
        ids = lm.renderer().prompts(prompts, [example.options for example in examples])
        limit = self.max_new_tokens or _DEFAULT_MAX_NEW_TOKENS + (reasoning_tokens(lm) if in_chat else 0)
        stop = StopStrings(() if in_chat else ["\n### "], after_reasoning=True)
        groups = lm.sample_from_ids(ids, 1, 0, limit, 0, stop=stop)
        return {
            request: _Answer(text.opening + text, not text.finished)
            for request, prompt, (text,) in zip(self._examples, ids, groups, strict=True)
            if lm.token_limit(len(prompt)) == len(prompt)
        }

    def _judge(self, ours: Mapping[str, _Answer]) -> records.Measurement:
        theirs = self._baseline
        if not (shared := [request for request in self._examples if request in ours and request in theirs]):
            raise InputError("The two sides have no request in common that both could answer.")
        cases = [(key, ours[key].shown_against(theirs[key]), theirs[key].shown_against(ours[key])) for key in shared]
        differing = [index for index, (_, first, second) in enumerate(cases) if first != second]
        verdicts, orders = (
            self.judge.judge_both_orders([cases[index] for index in differing]) if differing else ([], [])
        )
        wins = np.full(len(cases), 0.5)
        wins[differing] = np.array(verdicts, float)
        judged = ~np.isnan(wins)
        if differing and not judged[differing].any():
            raise PhasetraceError("The judge gave no verdict: it names neither A nor B, or no pair fits its context.")
        # A row for each pair: whether the first place won with our answer there, and with the baseline's there.
        first_won = np.array(orders, float).reshape(-1, 2)[judged[differing]]
        cut = np.array([[ours[request].is_cut, theirs[request].is_cut] for request in shared])
        longer = np.array([np.sign(len(first) - len(second)) for _, first, second in cases])
        shares = {
            "win_rate": wins[judged],
            "first_place_wins": first_won.mean(axis=1),
            "orders_agree": first_won.sum(axis=1) == 1,
            "longer_wins": (0.5 + longer * (wins - 0.5))[judged & (longer != 0)],
            "unjudged": ~judged,
            **({"truncated": cut[:, 0], "baseline_truncated": cut[:, 1]} if cut.any() else {}),
        }
        estimates = {
            name: share_estimate(values, np.ones(len(values))) for name, values in shares.items() if len(values)
        }
        rows = [{"variant": keys.JUDGED, "metric": metric, **estimate} for metric, estimate in estimates.items()]
        samples = []
        for index in np.flatnonzero(judged).tolist():
            texts = dict(zip(("prompt", "completion", "answer"), cases[index], strict=True))
            grade = {"correct": wins[index], "finished": not cut[index, 0]}
            samples.append({"variant": keys.JUDGED, "problem": index, **texts, **grade})
        details = {"kind": "win rate", "against": name_of(self.against), "truncations": {}}
        details["data"] = name_of(self.against if self.prompts is None else self.prompts)
        notes = self._notes(estimates.get("first_place_wins"), judged, cut)
        return records.Measurement(rows, {}, details, notes, samples)

    def _notes(self, bias: records.Row | None, judged: Any, cut: Any) -> list[str]:
        notes = []
        if unmatched := len(self._examples) - len(judged):
            notes.append(f"{plural(unmatched, 'request')} left out, with no answer from one side.")
        if unjudged := int((~judged).sum()):
            notes.append(f"{plural(unjudged, 'pair')} left out, with no verdict in one order or both.")
        if bias and self.judge.kind == "endpoint" and not bias["low"] <= 0.5 <= bias["high"]:
            notes.append(
                f"The judge chooses the first place {bias['value']:.0%} of the time, whichever answer is there. "
                "A pair that it judges by place alone counts as a tie, which pulls the win rate towards 50%."
            )
        if count := int(cut.any(axis=1).sum()):
            notes.append(
                f"In {plural(count, 'pair')}, an answer was cut off, and the other was cut to its length for the "
                "judge. Raise max_new_tokens to judge them whole, if the model's context has room."
            )
        return notes


def _is_table(source: Any) -> bool:
    """Return whether a source is a file or a list of rows, and not a model."""
    return isinstance(source, list) or (isinstance(source, str | os.PathLike) and Path(source).expanduser().is_file())


def _read_examples(source: Any, *, answered: bool = True) -> dict[str, Example]:
    """Return a source's examples by the text of their requests. Unless `answered`, they need no output."""
    examples: dict[str, Example] = {}
    repeats = 0
    for record in records_of(source, list(COLUMNS), None, None, "testing"):
        row = record.value if isinstance(record.value, dict) else {"prompt": record.value}
        prompt = {} if "instruction" in row else {"prompt": row.get("prompt", row.get("question"))}
        blank = {} if answered else {"output": "", "completion": "", **prompt}
        example = example_of(Record(record.source, record.place, {**row, **blank}))
        if example.prompt is None:
            raise InputError(
                f"{record.where}: a row needs an instruction and its output, or a prompt and a completion."
            )
        repeats += examples.setdefault(_text(example.prompt).strip(), example) is not example
    if repeats:
        warn(f"{plural(repeats, 'request')} repeated in {name_of(source)}. The first answer to each is used.")
    return examples


def _text(content: Prompt | None) -> str:
    return content if isinstance(content, str) else plain_text(content or [])


def _answers_in(examples: Mapping[str, Example]) -> dict[str, _Answer]:
    return {request: _Answer(_text(example.completion)) for request, example in examples.items()}


def _prompt_for(example: Example, in_chat: bool, has_template: bool) -> Prompt:
    """Return a request as messages for a chat model, and for a base model in Alpaca's plain format."""
    if isinstance(example.prompt, str):
        return [{"role": "user", "content": example.prompt}] if in_chat else example.prompt
    if not in_chat and (example.plain_prompt or not has_template):
        return example.plain_prompt or f"### Instruction:\n{_text(example.prompt).strip()}\n\n### Response:\n"
    return example.prompt or ""

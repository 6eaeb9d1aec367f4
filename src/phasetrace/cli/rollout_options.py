"""The options that say how to read other tools' rollouts, and what the commands print about their scores."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from phasetrace.cli.options import option, parse_pairs
from phasetrace.cli.output import print_lines, print_table
from phasetrace.console import log, printable

if TYPE_CHECKING:
    from phasetrace.ingest.rollouts.options import RolloutOptions
    from phasetrace.runs.storage.rollouts import Rollouts

_option = partial(option, panel="Saved rollouts")

Grader = Annotated[
    str | None,
    _option("--task NAME", "The grader: math-answer, short-answer or multiple-choice. Default: by the answers."),
]
RolloutColumns = Annotated[
    list[str] | None, _option("--column OURS=YOURS", "Name a column, as in completion=text. May be repeated.")
]


@dataclass(kw_only=True)
class ScoringOptions:
    """The options that say what decides whether a rollout is right."""

    score_by: Annotated[
        str | None,
        _option("--score-by file|grader", "Whether the file's own scores decide what is right, or the grader."),
    ] = None
    right_from: Annotated[float | None, _option("--right-from X", "The least stored score that counts as right.")] = (
        None
    )
    answers: Annotated[
        Path | None, _option("--answers FILE", "Reference answers by id or question, for rollouts that have none.")
    ] = None

    def parse(self, task: str | None, columns: list[str] | None) -> "RolloutOptions":
        """Return these options, with the values of --task and --column."""
        from phasetrace.ingest.rollouts.options import RolloutOptions

        given: dict[str, Any] = {"score_by": self.score_by, "right_from": self.right_from, "answers": self.answers}
        return RolloutOptions(task=task, columns=parse_pairs(columns, "--column", "completion=text") or None, **given)


def print_scoring(rollouts: "list[Rollouts]", json: bool, *, examples: bool = True) -> None:
    """Say what scored the rollouts, and give the audit of their reward. With `json`, that goes to standard error."""
    from phasetrace.report.sections.rollouts import disagreement_table, scoring_sentences

    sentences = scoring_sentences(rollouts)
    if json:
        for sentence in sentences:
            log.info("%s", printable(sentence))
    elif sentences:
        print_lines([*sentences, ""])
        if examples:
            print_table(disagreement_table(rollouts))

"""Give any task to verl, as Parquet files and a reward function."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phasetrace.integrations.task_adapter import TaskAdapter
from phasetrace.outputs.output_file import OutputFile
from phasetrace.tasks.problem import Problem


@dataclass(eq=False)
class ForVerl(TaskAdapter):
    """A task in the form that verl takes: `write` makes its Parquet files, and `compute_score` grades their rows.

    Args:
        task: The `Task` whose problems the model answers.
        size: The number of training rows. The default is all of them, or 10,000 of an endless task.
        reward: `"answer"` rewards a right final answer, and `"trace"` right steps as well.
        seed: Chooses and orders the training rows.
    """

    def write(self, folder: str | os.PathLike[str], *, force: bool = False) -> list[Path]:
        """Write `train.parquet`, and `test.parquet` if the task has test problems, and return their paths.

        Args:
            folder: Where to write them.
            force: Whether to replace files of those names that phasetrace did not write.
        """
        import pyarrow.parquet

        splits = [split for split in ("train", "test") if self._problems(split)]
        files = {split: OutputFile(Path(folder) / f"{split}.parquet", "problems", force=force) for split in splits}
        for split, file in files.items():
            rows = [
                {
                    "data_source": self.task.name,
                    "prompt": _messages(problem),
                    "reward_model": {"style": "rule", "ground_truth": str(problem.answer)},
                    "extra_info": {"split": split, "index": index, "problem": row_id},
                }
                for index, (row_id, problem) in enumerate(self._problems_by_id(split).items())
            ]
            with file.open_for_writing() as stream:
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stream)
        return [file.path for file in files.values()]

    def compute_score(
        self, data_source: str, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
    ) -> float:
        """Return 1 for a right completion and 0 for any other. verl calls this, and does not say if it was cut off.

        Args:
            data_source: The task's name, which is not used.
            solution_str: The completion.
            ground_truth: The row's answer, which is not used, since the task has its own.
            extra_info: The row's `extra_info`, which names its problem.
        """
        problem = self._find_problem((extra_info or {}).get("problem"))
        return self._reward_for(problem.with_chat_prompt(), solution_str, finished=True)


def _messages(problem: Problem) -> Any:
    """Return a problem's prompt as messages, which is all that verl takes. Plain text becomes a user's message."""
    prompt = problem.chat_prompt or problem.prompt
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

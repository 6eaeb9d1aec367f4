"""Read the outputs of two harnesses that store the answer they found as `pred`: Qwen's for maths, and MMLU-Pro's."""

from typing import Any


def matches(row: dict[str, Any]) -> bool:
    """Return whether a row has the columns of either."""
    return {"pred", "code", "gt"} <= row.keys() or {"pred", "answer", "answer_index", "options"} <= row.keys()


def flatten(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row with its completions and the harness's verdict under the usual names."""
    if "code" in row:
        return {"completions" if name == "code" else name: cell for name, cell in row.items()}
    texts = {"completion": row["model_outputs"]} if "model_outputs" in row else {}
    return texts | {"correct": row.get("pred") == row.get("answer")} | row

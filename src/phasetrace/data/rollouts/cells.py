"""Read the rollouts in one row, which may hold a text, messages, a list of either, or only counts."""

from collections.abc import Mapping
from typing import Any

from phasetrace.data.chat_messages import parsed_cell
from phasetrace.data.formats.number_parsing import is_missing, parse_number
from phasetrace.data.rollouts import columns

FIELDS_OF_A_ROLLOUT = ("completion", "reward", "correct", "finish_reason", "completion_tokens")
MAX_SAMPLES = 100_000

_SCALARS = {str, int, float, bool, type(None)}
_IN_AN_ITEM = {field: columns.FIELDS[field] for field in FIELDS_OF_A_ROLLOUT[1:]}


def are_plain(cells: Mapping[str, list[Any]]) -> bool:
    """Return whether these columns hold exactly one rollout in each row, with nothing nested."""
    if "samples" in cells or "finished" in cells:
        return False
    for field, values in cells.items():
        types = set(map(type, values))
        if not types <= ({str, type(None)} if field == "completion" else _SCALARS):
            return False
        if field != "completion" and str in types and any(str(value).startswith(("[", "{")) for value in set(values)):
            return False
    return True


def rollouts_in_row(row: dict[str, Any], *, is_share: bool) -> dict[str, list[Any]]:
    """Return each field's value for every rollout of a row, given its cells by field. A fault raises `ValueError`.

    `is_share` says whether the score beside a number of samples is their share that is right, or their count.
    """
    for field in row.keys() - {"completion"}:
        row[field] = parsed_cell(row[field]) if isinstance(row[field], str) and row[field][:1] in "[{" else row[field]
    if isinstance(reward := row.get("reward"), Mapping):
        row |= {"reward": None} | _fields_of(reward)
    samples, finished, cut_by = (row.pop(name, None) for name in ("samples", "finished", "cut_by"))
    if samples is not None and not any(isinstance(value, list) for value in row.values()):
        return {"correct": _from_counts(samples, row.get("correct", row.get("reward")), is_share)}
    if finished not in (None, "") and row.get("finish_reason") in (None, ""):
        # The files that `grade` writes say it in these two columns.
        cause = cut_by if cut_by in ("max_new_tokens", "context") else "length"
        flags = finished if isinstance(finished, list) else [finished]
        reasons = [cause if str(flag).strip().lower() in ("false", "no", "0", "0.0") else "stop" for flag in flags]
        row["finish_reason"] = reasons if isinstance(finished, list) else reasons[0]
    if "completion" in row:
        row |= _completions(row["completion"])
    lists = {field: value for field, value in row.items() if isinstance(value, list)}
    first, count = next(((field, len(lists[field])) for field in FIELDS_OF_A_ROLLOUT if field in lists), ("", 1))
    if (tokens := lists.get("completion_tokens")) is not None and count == 1 != len(tokens):
        lists["completion_tokens"] = [tokens]
    # Other numbers may go by these names, such as those of each token.
    unrelated = {
        field
        for field in ("reward", "correct")
        if "completion" in lists and len(lists.get(field, ())) not in (0, len(lists["completion"]))
    }
    row, lists = ({field: value for field, value in part.items() if field not in unrelated} for part in (row, lists))
    if other := next((field for field, value in lists.items() if len(value) != count), None):
        raise ValueError(f"{count} {first}s, but {len(lists[other])} of {other}")
    # One score beside several completions is their mean, or the best of them.
    summaries = {"reward", "correct", "completion_tokens"} - lists.keys() if count > 1 else set()
    result = {field: lists.get(field, [value] * count) for field, value in row.items() if field not in summaries}
    if "finish_reason" in result:
        # SGLang's is an object.
        reasons = [reason.get("type") if isinstance(reason, Mapping) else reason for reason in result["finish_reason"]]
        result["finish_reason"] = [reason if reason is None else str(reason) for reason in reasons]
    if "completion_tokens" in result:
        result["completion_tokens"] = [len(n) if isinstance(n, list) else n for n in result["completion_tokens"]]
    return result


def _from_counts(samples: Any, right: Any, is_share: bool) -> list[Any]:
    """Return a 1 or a 0 for each sample, given their number and how many were right, or what share."""
    if is_missing(samples) or is_missing(right):
        return [None]
    total = parse_number(samples, None, count=True)
    hits = parse_number(right, "," if "," in str(right) else ".")
    # In a count, `1,000` and `1.000` are a thousand, if there are that many samples.
    if not is_share and (grouped := parse_number(right, None, count=True)) <= total:
        hits = grouped
    if not is_share and (hits % 1 or "%" in str(right)):
        raise ValueError(f"{right} is no count of right samples. For shares, give --column accuracy=NAME")
    hits = hits * total if is_share else hits
    if not (0 <= hits <= total <= MAX_SAMPLES and total % 1 == 0 and abs(hits - round(hits)) <= 0.005 * total < 1e9):
        raise ValueError(f"{right} right of {samples} samples is impossible, or past the limit of {MAX_SAMPLES:,}")
    return [1] * round(hits) + [0] * round(total - round(hits))


def _completions(given: Any) -> dict[str, list[Any]]:
    """Return the texts in a cell, with any scores and finish reasons that it holds beside them."""
    items = given if isinstance(given, list) and given else [None if given == [] else given]
    if all(type(item) is str for item in items):
        return {"completion": items}
    # A conversation has other roles than the assistant's. Without them, each item is a sample.
    if any(isinstance(item, Mapping) and item.get("role", "assistant") != "assistant" for item in items):
        items = items[-1:]
    items = [item[-1] if isinstance(item, list) and item and isinstance(item[-1], Mapping) else item for item in items]
    found = [_fields_of(item) if isinstance(item, Mapping) else {} for item in items]
    fields = {
        field: [each.get(field) for each in found] for field in _IN_AN_ITEM if any(field in each for each in found)
    }
    return {"completion": list(map(_text_of, items)), **fields}


def _fields_of(item: Mapping[str, Any]) -> dict[str, Any]:
    names = {field: next((name for name in usual if name in item), None) for field, usual in _IN_AN_ITEM.items()}
    return {field: item[name] for field, name in names.items() if name}


def _text_of(item: Any) -> str | None:
    """Return a completion's text, after its reasoning in `<think>` tags, or None if it is null.

    An API gives the reasoning in a field of its own, and no content if it was cut off there.
    """
    if isinstance(item, list):
        raise ValueError("a completion is a list, and not a text or messages")
    if not isinstance(item, Mapping):
        return None if item is None or item != item else str(item)
    message = item.get("message") or item
    words = next((message[name] for name in ("content", "text", *columns.COMPLETION) if name in message), None)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    if isinstance(words, list):
        parts = [part if isinstance(part, Mapping) else {"text": part} for part in words]
        reasoning = reasoning or "".join(part.get("reasoning") or part.get("thinking") or "" for part in parts)
        words = "".join(str(part.get("text") or "") for part in parts)
    if reasoning:
        return f"<think>{reasoning}" + (f"</think>{words}" if words else "")
    # A reply that only calls a tool, or that was cut off before its first word, is an answer all the same.
    has_ended = message.get("tool_calls") or item.get("finish_reason") == "length"
    return str(words) if words is not None else "" if has_ended else None

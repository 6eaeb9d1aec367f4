"""Read the output of OpenAI's batch API, which vLLM and other servers write too, and plain responses of that API."""

from typing import Any


def matches(row: dict[str, Any]) -> bool:
    """Return whether a row is a batch's result, or a response with its `choices`."""
    choices = row.get("choices")
    is_response = isinstance(choices, list) and any(
        isinstance(item, dict) and "finish_reason" in item for item in choices
    )
    return is_response or ("custom_id" in row and isinstance(row.get("response") or row.get("error"), dict))


def flatten(row: dict[str, Any]) -> dict[str, Any]:
    """Return a row with a completion for each choice. A request that failed has a null one."""
    body = (row.get("response") or {}).get("body") or {} if "custom_id" in row and "choices" not in row else row
    choices = body.get("choices") or []
    # The usage is that of all the choices together.
    tokens = (body.get("usage") or {}).get("completion_tokens") if len(choices) == 1 else None
    others = {name: cell for name, cell in row.items() if name not in ("response", "error", "choices", "usage")}
    if "custom_id" in row:
        others.pop("id", None)
    return others | {"completions": choices or None, "completion_tokens": tokens}

"""Words for readers in place of the names under which runs store ways of answering and edits of a model."""

import re

from phasetrace import keys

_EDITS = {
    r"keep-(\d+)": r"only the top \1",
    r"keep-(\d+)-(\d+)": r"only ranks \1 to \2",
    r"remove-(\d+)": r"without the top \1",
    r"remove-(\d+)-(\d+)": r"without ranks \1 to \2",
    r"(head|tail)-remove": r"the \1 removed",
    r"(head|tail)-scale-(.+)": r"the \1 scaled by \2",
    r"(head|tail)-noise-(.+)": r"noise of \2 in the \1",
    keys.ORIGINAL: "unedited",
}


def edit_label(variant: str) -> str:
    """Return an ablation's or an intervention's variant in words: `only the top 10` for `keep-10`."""
    edit = variant.removesuffix(keys.control_variant(""))
    words = (match.expand(label) for pattern, label in _EDITS.items() if (match := re.fullmatch(pattern, edit)))
    return next(words, edit) + ("" if edit == variant else ", random control")


def decoding_label(variant: str) -> str:
    """Return a way of answering in words: `sampled at temperature 0.7` for `sampled-0.7`."""
    return variant.replace(f"{keys.SAMPLED}-", f"{keys.SAMPLED} at temperature ")

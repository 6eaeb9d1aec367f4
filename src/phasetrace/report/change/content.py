"""Gathers the section on what changed, for one run."""

from collections.abc import Sequence
from typing import Any

from phasetrace.analysis.geometry_changes import spans_to_explain
from phasetrace.analysis.traces import Trace
from phasetrace.report.change import explanations, movement
from phasetrace.report.formatting import evenly_spaced

_MOST_SPANS = 8


def change_sentences(geometry: Trace | None, changes: Sequence[Trace], from_init: bool | None = None) -> list[str]:
    """Return what moved a run's RankMe, and how far its `Change` measures find that the model moved."""
    sentences = []
    if geometry:
        for span in spans_to_explain(geometry, from_init)[-_MOST_SPANS:]:
            sentences += [" ".join(found)] if (found := explanations.span_sentences(span)) else []
    return sentences + [sentence for trace in changes for sentence in movement.movement_sentences(trace)]


def change_content(
    geometry: Trace | None, changes: Sequence[Trace], from_init: bool | None, suffix: str, *, with_texts: bool
) -> dict[str, Any]:
    """Return the section's `sentences`, `charts` and `tables`, and then those of the last checkpoint's directions."""
    content: dict[str, Any] = {"sentences": change_sentences(geometry, changes, from_init), "charts": [], "tables": []}
    content |= {"directions_of": "", "direction_sentences": [], "directions": None}
    if geometry:
        last, spans = geometry.points[-1], spans_to_explain(geometry, from_init)[-_MOST_SPANS:]
        content["tables"].append(explanations.layer_table(spans, all_layers=len(spans) == 1))
        if directions := last.details.get("directions"):
            first = f"The first has {directions[0]['share']:.1%} of the variance. "
            clause = explanations.direction_clause(directions[0])
            first += f"It {clause}." if clause else "No one cause in the table accounts for half of it."
            content["direction_sentences"] = [first, *explanations.activation_sentence(last)]
            content |= {
                "directions_of": last.name,
                "directions": explanations.direction_table(last, with_texts=with_texts),
            }
    for number, trace in enumerate(changes, 1):
        last = trace.points[-1]
        content["charts"] += movement.movement_charts(trace, suffix + f"-{number}" * (len(changes) > 1))
        shown = evenly_spaced(trace.points) if len(last.details["layers"]) == 1 else [last]
        content["tables"] += [movement.movement_table(trace, shown), movement.kind_table(last)]
        content["tables"].append(movement.kl_table(last, with_texts=with_texts))
    return content | {"tables": [table for table in content["tables"] if table.rows]}

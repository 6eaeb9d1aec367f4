"""The rows, arrays and details under which a run stores one spectrum."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from phasetrace.runs.records import Measurement
from phasetrace.stats.geometry.summary import Summary

_MAX_DOMINANT_TEXTS = 20
_EXCERPT_LENGTH = 120


def add_spectrum(
    result: Measurement, variant: str, summary: Summary, place_and_text: Callable[[int], tuple[str, Any]], **about: Any
) -> None:
    """Add one variant's spectrum to a geometry's measurement.

    Args:
        result: The measurement, whose details have `variants`.
        variant: The variant's name.
        summary: Its metrics and eigenvalues.
        place_and_text: Gives these for a sample's index, to name the samples that dominate the spectrum.
        **about: What it `varies`, its `probe`, its `cut` and its `width`.
    """
    result.rows += [{"variant": variant, **asdict(estimate)} for estimate in summary.estimates]
    result.notes += [note for note in summary.notes if note not in result.notes]
    result.arrays[f"{variant}/eigenvalues"] = summary.spectrum.eigenvalues
    for metric, spread in summary.spreads.items():
        result.arrays[f"{variant}/{metric}_errors"] = spread.errors
    dominant = [
        (row, share, *place_and_text(row)) for row, share in list(summary.dominant.items())[:_MAX_DOMINANT_TEXTS]
    ]
    result.details["variants"][variant] = {
        **about,
        "fit": asdict(summary.fit) if summary.fit else None,
        "freedom": next((spread.freedom for spread in summary.spreads.values()), None),
        "dominant_count": len(summary.dominant),
        "dominant_share": sum(summary.dominant.values()),
        "dominant": [
            {"index": row, "place": place, "share": share, "text": str(text)[:_EXCERPT_LENGTH]}
            for row, share, place, text in dominant
        ],
    }

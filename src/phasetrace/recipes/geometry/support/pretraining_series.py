"""What the recipe `pretraining-phases` reads from each series of checkpoints: its curves, phases and variations."""

from dataclasses import dataclass

from phasetrace import Run, find_phases
from phasetrace.analysis.robustness import Variation, robustness_variations
from phasetrace.analysis.traces import latest_geometry
from phasetrace.recipes.framework.curves import RunCurves, read_curves
from phasetrace.stats.curves.phases import Phase


@dataclass(frozen=True)
class PretrainingSeries:
    """What was measured over one model's pretraining checkpoints.

    Attributes:
        curves: Every measured curve.
        phases: The phases of its RankMe curve.
        variations: The same curve on other layers, text counts, text lengths and probes.
        duplicates: How many checkpoints repeat another's weights, and are left out.
    """

    curves: RunCurves
    phases: list[Phase]
    variations: list[Variation]
    duplicates: int = 0

    @property
    def phase_names(self) -> list[str]:
        return [phase.name for phase in self.phases]


def read_series(run: Run) -> PretrainingSeries:
    """Read a finished run that measured geometry over pretraining."""
    geometry = latest_geometry(run)
    duplicates = sum(point.stale for point in geometry.measured)
    return PretrainingSeries(read_curves(run), find_phases(run), robustness_variations(geometry), duplicates)

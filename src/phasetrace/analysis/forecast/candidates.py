"""What else a run knows of the checkpoints that were forecast, to help choose among them: each loss, and RankMe."""

from collections import defaultdict

from phasetrace.analysis.behaviour_curves import leading_curves
from phasetrace.analysis.imported_scores import imported_in, score_title
from phasetrace.analysis.traces import read_behaviour, read_traces
from phasetrace.runs.records import Checkpoint, Row
from phasetrace.runs.run import Run


class CandidateScores:
    """A run's losses and RankMe, by checkpoint."""

    def __init__(self, run: Run) -> None:
        self._by_address = defaultdict[str, dict[str, Row]](dict)
        for trace in (trace for trace in read_behaviour([run]) if trace.kind == "loss"):
            for curve, point in ((curve, point) for curve in leading_curves(trace) for point in trace.points):
                if curve.is_loss and (row := curve.row(point)):
                    self._by_address[point.checkpoint.address][curve.title] = row
        for point in (point for trace in read_traces([run])[:1] for point in trace.points):
            self._by_address[point.checkpoint.address]["RankMe"] = point.rows[point.headline, "rankme"]
        self._imported = imported_in(run).current

    def of(self, checkpoint: Checkpoint) -> dict[str, Row]:
        """Return a checkpoint's rows by title. Imported rollouts get those of the checkpoint they are joined to."""
        at_step = [row for row in self._imported if row["step"] == checkpoint.step is not None]
        address = next((row["checkpoint"] for row in at_step if row["source"] == checkpoint.source), checkpoint.address)
        by_title = defaultdict[str, list[Row]](list)
        for row in at_step:
            if row["checkpoint"] == address and row["metric"].lower().endswith(("loss", "rankme")):
                # With no checkpoint to join them, only the user knows whether a log is this training's.
                by_title[score_title(row) if address else f"{score_title(row)} in {row['run']}"].append(row)
        # Where several trainings logged the same thing at this step, none is known to be this one's.
        return self._by_address.get(address, {}) | {title: rows[0] for title, rows in by_title.items() if not rows[1:]}

from typing import TYPE_CHECKING, Annotated, Any

from phasetrace.cli import options
from phasetrace.cli.options import feature_option, probe_option
from phasetrace.cli.output import print_json, print_sentences, print_table
from phasetrace.cli.sweep_options import SweepOptions

if TYPE_CHECKING:
    from phasetrace.runs.run import Run


@options.grouped
def trace(
    sweeping: SweepOptions,
    models: options.Models,
    out: options.Out,
    texts: Annotated[
        str | None,
        probe_option(
            metavar="SOURCE",
            help="A file, a folder, owner/name:config:split on the hub, or builtin. Default: the run's; or the probe "
            "and settings of the training that saved the checkpoints; or FineWeb.",
        ),
    ] = None,
    limit: Annotated[int | None, probe_option(metavar="N", help="Use a sample of N texts. Default: 15,000.")] = None,
    column: Annotated[str | None, probe_option(metavar="NAME", help="The column of the texts.")] = None,
    max_tokens: Annotated[
        int | None, probe_option(metavar="N", help="Cut each text at its last whole character within N. Default: 512.")
    ] = None,
    other_texts: Annotated[list[str] | None, probe_option(metavar="SOURCE", help="A probe to compare with.")] = None,
    layers: Annotated[
        str | None, feature_option(metavar="LIST", help="last (default), all, or such as 0,6,-2.")
    ] = None,
    pooling: Annotated[str | None, feature_option(metavar="NAME", help="last (default), mean or tokens (all).")] = None,
    final_norm: Annotated[
        bool | None, feature_option(help="Take the last layer after the final norm (default), or before.")
    ] = None,
    convention: options.Convention = None,
    alpha_window: options.AlphaWindow = None,
    robustness: Annotated[
        bool, feature_option("--robustness", help="Also vary the layer, text count, text length and probe.")
    ] = False,
) -> None:
    """Measure RankMe and alpha-ReQ over a series of checkpoints, find its phases, and write a report."""

    def geometry() -> Any:
        from phasetrace.measures.geometry.geometry import Geometry

        return Geometry(
            texts,
            limit=limit,
            column=column,
            max_tokens=max_tokens,
            layers=layers,
            pooling=pooling,
            final_norm=final_norm,
            convention=convention,
            alpha_window=options.parse_window(alpha_window),
            robustness=robustness,
            other_texts=other_texts or (),
        )

    sweeping.run(models, geometry, out, lambda run, addresses: _print_results(run, addresses, sweeping.json))


def _print_results(run: "Run", addresses: set[str], json: bool) -> None:
    from phasetrace.analysis.robustness import variations
    from phasetrace.analysis.traces import read_traces
    from phasetrace.report.sections import geometry_tables
    from phasetrace.report.sections.geometry_findings import findings

    traces = [one for one in read_traces([run]) if one.series.measure == "geometry" and not one.superseded]
    points = [point for one in traces for point in one.measured if point.checkpoint.address in addresses]
    points = [point for point in points if point.continues not in points]
    if json:
        print_json(row for point in points for row in point.rows.values())
    elif points:
        robustness = variations(traces[0])
        print_table(geometry_tables.checkpoint_table(points, every_layer=not robustness, brief=True))
        print_table(geometry_tables.robustness_table(robustness))
        print_sentences(findings(traces[0]))

"""The sentences, tables and charts of a `Change`: how far a model moved from its reference, and where."""

from collections.abc import Callable

from phasetrace import keys
from phasetrace.analysis.traces import Point, Trace
from phasetrace.console import Table, join_and, number
from phasetrace.report.charts import vega_lite as vl
from phasetrace.report.charts.heat_maps import checkpoint_columns, heat_map
from phasetrace.report.formatting import marked_name, supported, with_interval, without_empty_columns
from phasetrace.report.labels import layer_label
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Checkpoint
from phasetrace.runs.storage.manifest import read_entries

_MAP_WIDTH = 220
_OF_FEATURES = {"cka": "CKA", "neighbour_overlap": "Shared neighbours", "subspace_overlap": "Top directions' overlap"}
_OF_WEIGHTS = {"weight_change": "Weight change", "update_rank": "Update's rank", "unchanged_share": "Unchanged"}


def movement_sentences(trace: Trace) -> list[str]:
    """Return how far the last checkpoint is from its reference, and in which layers and weights."""
    point = trace.points[-1]
    deepest, ckas = point.details["layers"][-1], point.rows_by_variant("cka")
    figures = [f"the KL is {supported(row)} nats"] if (row := point.row("kl", keys.LAST)) else []
    if deepest in ckas:
        shared = point.value("neighbour_overlap", deepest) or 0
        figures += [f"CKA is {supported(ckas[deepest])}", f"{shared:.0%} of the neighbours are shared"]
    if (moved := point.value("weight_change", keys.ALL)) is not None:
        which = "the weights that both have" if point.details["weights_left_out"] else "the weights"
        figures.append(f"{which} have moved by {number(100 * moved)}% of their size")
    sentences = [f"From {reference_names(trace)[point]} to {point.name}, {join_and(figures)}."] if figures else []
    if len(ckas) > 1 and (changed := [layer for layer, row in ckas.items() if row["value"] < 1 - 1e-9]):
        least = min(ckas, key=lambda layer: ckas[layer]["value"])
        start = "" if changed[0] == next(iter(ckas)) else f" They first differ at {changed[0]}."
        sentences.append(f"The features are least alike at {least}, with a CKA of {supported(ckas[least])}.{start}")
    return sentences + (_weight_sentences(point) if moved else [])


def movement_table(trace: Trace, points: list[Point]) -> Table:
    """Return each checkpoint's distance from its reference, with a line for each layer."""
    rows, references = [], reference_names(trace)
    others = [point for point in points if point.details["reference"] != point.checkpoint.address]
    for point in others or points:
        for layer in (layers := point.details["layers"]):
            cells = [_value(point, metric, layer) for metric in _OF_FEATURES]
            whole = [
                with_interval(point.row("kl", keys.LAST)),
                *(_value(point, name, keys.ALL) for name in _OF_WEIGHTS),
            ]
            labels = [marked_name(point), references[point], "" if layers == [keys.LAST] else layer]
            rows.append([*labels, *cells, *(whole if layer == layers[-1] else [""] * len(whole))])
    header = ["Checkpoint", "Against", "Layer", *_OF_FEATURES.values(), "KL (95%)", *_OF_WEIGHTS.values()]
    if len(others or points) == 1 and len(rows) > 1:
        header, rows = [f"{rows[0][1]} to {rows[0][0]}", *header[3:]], [row[2:] for row in rows]
    halves = {point.details.get("weights_dtype", "") for point in points} & {"bfloat16", "float16"}
    footnote = f"The weights are in {join_and(sorted(halves))}, which rounds small updates away." if halves else ""
    return without_empty_columns(header, rows, footnote)


def kind_table(point: Point) -> Table:
    """Return the update of each kind of matrix at one checkpoint."""
    kinds = [variant for variant in point.rows_by_variant("unchanged_share") if keys.is_breakdown(variant)]
    rows = [[_kind_name(kind), *(_value(point, metric, kind) for metric in _OF_WEIGHTS)] for kind in kinds]
    return without_empty_columns([f"Weights of {point.name}", *_OF_WEIGHTS.values()], rows)


def kl_table(point: Point, *, with_texts: bool) -> Table:
    """Return the texts after which a checkpoint's next token differs most from its reference's."""
    rows = [
        [text["place"], number(text["kl"]), repr(text["loses"]), repr(text["gains"]), f"…{text['text']}" * with_texts]
        for text in point.details.get("largest_kl", ())
        if text["kl"] > 1e-9
    ]
    return without_empty_columns([f"Largest KL at {point.name}", "KL", "Loses most", "Gains most", "Text ends"], rows)


def movement_charts(trace: Trace, suffix: str) -> list[vl.Chart]:
    """Return the map of change by layer and checkpoint. `suffix` keeps several measures' files apart."""
    references, (columns, x) = reference_names(trace), checkpoint_columns(trace, _MAP_WIDTH)
    by_block = [(keys.parse_block, metric, _OF_WEIGHTS[metric], False) for metric in ("weight_change", "update_rank")]
    maps: list[tuple[Callable[[str], object], str, str, bool]] = [
        *((bool, metric, title, True) for metric, title in _OF_FEATURES.items()),
        (bool, "kl", "KL from the reference", False),
        *by_block,
    ]
    panels = []
    for is_drawn, metric, title, is_likeness in maps:
        cells = [
            vl.datum(row, Layer=layer_label(variant), Against=references[point])
            | {"Checkpoint": point.name, **columns[point]}
            for point in trace.points
            for variant, row in point.rows_by_variant(metric).items()
            if is_drawn(variant)
        ]
        if cells:
            panels.append(_map(cells, title, "Block" if metric in _OF_WEIGHTS else "Layer", x, is_likeness))
    caption = "Darker is more change. Layer 0 is the embeddings, and block i gives layer i."
    if len(trace.points[-1].details["layers"]) == 1:
        caption += " For every layer's features, measure with --layers all."
    body = {"concat": panels, "columns": 2, "spacing": 20, "resolve": {"scale": {"color": "independent"}}}
    against = join_and(list(dict.fromkeys(references.values())))
    title = f"Change from {'the previous checkpoint' if trace.series.settings['against'] == 'previous' else against}"
    return [vl.Chart(f"change{suffix}", title + f": {trace.label}" * bool(suffix), caption, body)] if panels else []


def reference_names(trace: Trace) -> dict[Point, str]:
    """Return the short name of each point's reference."""
    own = [entry.checkpoint for entry in read_entries(trace.run)]
    names, addresses = short_names(own), {point: point.details["reference"] for point in trace.measured}
    others = [Checkpoint(address) for address in set(addresses.values()) - names.keys()]
    names = short_names([Checkpoint(checkpoint.address) for checkpoint in own] + others) | names
    return {point: names[address] for point, address in addresses.items()}


def _map(cells: list[vl.Spec], title: str, rows: str, x: vl.Spec, is_likeness: bool) -> vl.Spec:
    """Return a heat map of layers by checkpoints, or a curve if there is only one layer."""
    layers, tips = list(dict.fromkeys(cell["Layer"] for cell in cells)), ("Checkpoint", "Against", "Layer", "Value")
    if len(layers) == 1:
        curve = [vl.line(cells), vl.dots(cells, 25, tips)]
        panel = vl.panel(_MAP_WIDTH + 50, 110, curve, x=x | {"field": "middle"}, y=vl.quantity("value", None))
    else:
        colour = vl.quantity("value", None, scheme="blues", reverse=is_likeness) | {"legend": {"gradientLength": 90}}
        height = min(330, max(110, 14 * len(layers)))
        panel = vl.panel(_MAP_WIDTH, height, [heat_map(cells, x, layers, tips, rows)], color=colour)
    return {"title": vl.heading(title), **panel}


def _weight_sentences(point: Point) -> list[str]:
    changes, clauses = {variant: row["value"] for variant, row in point.rows_by_variant("weight_change").items()}, []
    for among, is_wanted, name in (
        ("blocks", keys.parse_block, str),
        ("kinds of matrix", keys.is_breakdown, _kind_name),
    ):
        every = list(filter(is_wanted, changes))
        if changed := [variant for variant in every if changes[variant]]:
            is_few, most = len(changed) <= min(3, len(every) - 1), name(max(changed, key=changes.__getitem__))
            which = f"only {join_and(list(map(name, changed)))} moved" if is_few else f"{most} moved most"
            clauses.append(f"Of the {among}, {which}.")
    if rank := point.value("update_rank", keys.ALL):
        clauses.append(f"A matrix's update has a stable rank of {number(rank)} on average.")
    return [" ".join(clauses)] if clauses else []


def _kind_name(variant: str) -> str:
    return variant.partition(":")[2]


def _value(point: Point, metric: str, variant: str) -> str:
    return supported(point.row(metric, variant))

"""A table for a paper, with a row for each checkpoint and a column for each metric, as LaTeX or Markdown."""

import re
import unicodedata
from collections.abc import Sequence

from phasetrace.analysis.metric_curves import TRAINING, MetricCurve, choose_curves
from phasetrace.console import Table, amount, join_and, plural, printable
from phasetrace.errors import warn
from phasetrace.report.formatting import with_interval, without_empty_columns
from phasetrace.report.labels import curve_label
from phasetrace.runs.checkpoint_labels import short_names
from phasetrace.runs.records import Row
from phasetrace.runs.run import Run
from phasetrace.runs.storage.manifest import read_entries

_Line = tuple[Row, dict[MetricCurve, str]]

_MOST_STEPS = 50
_NAME_COLUMNS = ("Checkpoint", "Stage")
# About as many letters as fit across a page.
_MOST_LETTERS = 110
_BEYOND_PDFLATEX = re.compile("[^\\0-\\u017f–—‘’“”…†→]")


def _greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.title() if letter.isupper() else name.lower()


_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
        # After the \\ that ends a row, these two would be read as its options.
        **{sign: f"{{{sign}}}" for sign in "[*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # pdfLaTeX reads accented Latin letters as they are, but not these.
        **{sign: f"$\\{name}$" for sign, name in zip("∞≥≤≈", ("infty", "geq", "leq", "approx"), strict=True)},
        **{letter: f"$\\{_greek_name(letter)}$" for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
        "²": "$^2$",
        "−": "$-$",
    }
)
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~&$]")


def checkpoint_table(run: Run, metrics: Sequence[str]) -> Table:
    """Return the chosen metrics of each checkpoint, with their intervals. By default, each measure's main ones.

    A logged or imported value stands beside the checkpoint of its step. In a run with no checkpoints, each step that
    has a value is a row.
    """
    curves = [curve for group in choose_curves([run], metrics) for curve in group]
    checkpoints = [entry.checkpoint for entry in read_entries(run)]
    names = short_names(checkpoints)
    rows: dict[object, Row] = {
        each.address: {"name": names[each.address], "stage": each.stage, "step": each.step, "tokens": each.tokens}
        for each in checkpoints
    }
    by_step = {(each.stage, each.step): each.address for each in checkpoints if each.step is not None}
    cells: dict[object, dict[MetricCurve, str]] = {}
    for curve in curves:
        for point in curve.trace.points if curve.trace else ():
            if row := curve.row(point):
                cells.setdefault(point.checkpoint.address, {})[curve] = with_interval(row)
        for row in curve.logged:
            place = row.get("checkpoint") or by_step.get((row["stage"], row["step"]))
            if not checkpoints:
                rows.setdefault(place := (row["stage"], row["step"], row["step"] is None and row["tokens"]), row)
            cells.setdefault(place, {})[curve] = with_interval({"low": None} | row)
    shown = [(row, cells[place]) for place, row in rows.items() if place in cells]
    if not checkpoints:
        shown = _in_order(shown, curves)
    for curve in (curve for curve in curves if checkpoints and curve.logged):
        kept = sum(curve in values for _, values in shown)
        # A training logs far more steps than it saves, as the footnote says.
        if kept < len(curve.logged) and (curve.measure != TRAINING or not kept):
            warn(
                f"The table has {kept:,} of the {plural(len(curve.logged), 'value')} of {curve_label(curve)}, since no "
                "checkpoint goes with the others. `import --stage` names their stage, and CSV has them all."
            )
    counts = [row["tokens"] for row, _ in shown]
    tokens = [amount(count) for count in counts] if None not in counts else [""] * len(counts)
    if len(set(tokens)) < len(set(counts)) and None not in counts:
        tokens = [f"{count:,}" for count in counts]
    several_stages = len({row["stage"] for row, _ in shown}) > 1
    lines = [
        [
            row.get("name", ""),
            row["stage"] or "" if several_stages and row["stage"] != row.get("name") else "",
            "" if row["step"] is None else f"{row['step']:,}",
            count,
            *(values.get(curve, "") for curve in curves),
        ]
        for (row, values), count in zip(shown, tokens, strict=True)
    ]
    footnote = (
        "In brackets: 95% intervals." if any("(" in cell for _, values in shown for cell in values.values()) else ""
    )
    if any(curve.measure == TRAINING for curve in curves):
        footnote = f"{footnote} A value from the training's log is the one of that very step.".strip()
    return without_empty_columns([*_NAME_COLUMNS, "Step", "Tokens", *map(curve_label, curves)], lines, footnote)


def _in_order(shown: list[_Line], curves: Sequence[MetricCurve]) -> list[_Line]:
    """Sort the steps of a log. Of too many for a page, keep those that have the sparsest metric."""
    stages = list(dict.fromkeys(row["stage"] for row, _ in shown))
    shown = sorted(shown, key=lambda line: (stages.index(line[0]["stage"]), line[0]["step"] or line[0]["tokens"] or 0))
    sparsest = min(curves, key=lambda curve: len(curve.logged))
    if len(shown) <= _MOST_STEPS or len(kept := [line for line in shown if sparsest in line[1]]) == len(shown):
        return shown
    warn(f"Of {len(shown):,} steps, the table has the {len(kept):,} at which {curve_label(sparsest)} was logged.")
    return kept


def as_latex(table: Table) -> str:
    """Return a table as a `tabular` with the rules of the booktabs package."""

    def line(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"(?<![^ (])-(?=\d)", "$-$", printable(cell).translate(_LATEX)) for cell in cells)
        return " & ".join(escaped).replace("--", "-{}-") + r" \\"

    columns = "".join("l" if name in _NAME_COLUMNS else "r" for name in table.header)
    opening = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}"]
    body = [r"\toprule", line(table.header), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    notes = [note.translate(_LATEX) for note in re.split(r"(?<=\.) ", table.footnote) if note]
    body += [rf"\multicolumn{{{len(columns)}}}{{l}}{{\footnotesize {note}}} \\" for note in notes]
    if signs := list(dict.fromkeys(_BEYOND_PDFLATEX.findall("".join(body)))):
        warn(f"pdfLaTeX cannot set {join_and(signs)}. Use LuaLaTeX with a font that has them, or edit those names.")
    if sum(max(map(len, column)) + 2 for column in zip(table.header, *table.rows, strict=True)) > _MOST_LETTERS:
        warn("The table is likely to be wider than a page. Choose fewer columns with --metric.")
    return "\n".join([*opening, *body, r"\end{tabular}", ""])


def as_markdown(table: Table) -> str:
    """Return a table in GitHub's Markdown."""

    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", printable(cell)) for cell in cells) + " |"

    alignment = line(["---" if name in _NAME_COLUMNS else "---:" for name in table.header])
    footnote = ["", table.footnote] if table.footnote else []
    return "\n".join([line(table.header), alignment, *map(line, table.rows), *footnote, ""])

"""`phasetrace trace`: the geometry of a series of checkpoints."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any

import phasetrace
from phasetrace.cli import options
from phasetrace.cli.options import AlphaWindow, Convention, feature_option, probe_option
from phasetrace.cli.sweep_options import SweepOptions
from phasetrace.cli.sweep_output import print_geometry


@dataclass(kw_only=True)
class GeometryOptions:
    """The options that say on which texts, and how, geometry is measured. Each is a keyword of `Geometry`."""

    texts: Annotated[
        str | None,
        probe_option(
            "--texts SOURCE",
            "The texts whose hidden states are measured: a file, a folder, owner/name:config:split on the hub, or "
            "builtin, which needs no download; or token ids in a .bin or .npy file. Default: the run's; or those of "
            "the training that saved the checkpoints; or the web texts of FineWeb.",
        ),
    ] = None
    limit: Annotated[int | None, probe_option("--limit N", "Sample N of the texts. Default: 15,000.")] = None
    column: Annotated[str | None, probe_option("--column NAME", "The column that holds the texts.")] = None
    max_tokens: Annotated[
        int | None,
        probe_option("--max-tokens N", "Truncate each text to N tokens, at a whole character. Default: 512."),
    ] = None
    token_dtype: Annotated[
        str | None, probe_option("--token-dtype NAME", "The type of the ids in a .bin file. Default: uint16.")
    ] = None
    other_texts: Annotated[
        list[str] | None, probe_option("--other-texts SOURCE", "Other texts to compare results on. May be repeated.")
    ] = None
    layers: Annotated[
        str | None,
        feature_option(
            "--layers LIST",
            "last (default), last-prenorm (before the final norm), all, or such as 0,6,-2, where 0 is the embeddings.",
        ),
    ] = None
    pooling: Annotated[
        str | None,
        feature_option(
            "--pooling NAME",
            "Which hidden state stands for a text: last (its last token's, the default), mean, or tokens to keep all.",
        ),
    ] = None
    final_norm: Annotated[
        bool | None,
        feature_option(
            "--final-norm/--no-final-norm", "Take the last layer after the final norm (default), or before."
        ),
    ] = None
    convention: Convention = None
    alpha_window: AlphaWindow = None
    robustness: Annotated[
        bool, feature_option("--robustness", "Check the result on other layers, text counts, text lengths and texts.")
    ] = False


@options.with_option_groups
def trace(
    *,
    models: options.Models,
    out: options.Out,
    against: Annotated[
        str | None,
        feature_option(
            "--against REFERENCE",
            "Also measure how far the features, predictions and weights are from the first checkpoint, the previous "
            "one, or a model: first, previous or MODEL.",
        ),
    ] = None,
    geometry: GeometryOptions,
    sweep: SweepOptions,
) -> None:
    """Measure RankMe and alpha over checkpoints, and find their phases.

    Each checkpoint reads the same texts, called the probe. RankMe is the effective number of directions that their
    hidden states use. Alpha is how steeply the variance falls from the largest direction to the smaller ones. The
    phases are warm-up (RankMe falls at the very start), expansion (it rises) and compression (it falls again).

    Examples:
        phasetrace trace out/my-training --texts held-out.jsonl --out runs/mine
        phasetrace trace out/my-training --texts held-out.jsonl --layers all --against first --out runs/layers
        phasetrace trace pythia-1b --checkpoints 25 --out runs/pythia --dry-run
    """
    window = options.parse_alpha_window(geometry.alpha_window)
    settings: dict[str, Any] = asdict(geometry) | {"alpha_window": window, "other_texts": geometry.other_texts or ()}

    def make_measures() -> list[Any]:
        measure = phasetrace.Geometry(**settings)
        return [measure] if against is None else [measure, phasetrace.Change(measure, against=against)]

    sweep.run(models, out, make_measures, print_results=print_geometry, previews=False)

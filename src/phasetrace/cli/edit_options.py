"""The options that `ablate` and `intervene` share. Both score a task while they edit one layer's hidden states."""

import re
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

from phasetrace.cli.options import option, probe_option
from phasetrace.errors import InputError

edit_option = partial(option, panel="Editing the hidden states")


@dataclass(kw_only=True)
class EditOptions:
    """The layer to edit, the random controls, and the texts whose hidden states give the principal directions."""

    layer: Annotated[str, edit_option("--layer N", "The layer to edit: last, or its number.")] = "last"
    controls: Annotated[int, edit_option("--controls N", "How many random subspaces to average in each control.")] = 1
    seed: Annotated[int, edit_option("--seed N", "The random seed for the controls' subspaces.")] = 0
    texts: Annotated[
        str | None, probe_option("--texts SOURCE", "Texts to find the directions on. Default: the run's, or FineWeb.")
    ] = None
    probe_limit: Annotated[int | None, probe_option("--probe-limit N", "Sample N texts. Default: 15,000.")] = None
    max_tokens: Annotated[int, probe_option("--max-tokens N", "Truncate each text to N tokens.")] = 512

    def __post_init__(self) -> None:
        if not re.fullmatch(r"last|-?\d{1,4}", self.layer):
            raise InputError(f"--layer is last or a number; not {self.layer!r:.40}.")

    def settings(self) -> dict[str, Any]:
        """Return the keywords for `SingleTaskOptions.measure`. Any layer but the last goes into the measure's name."""
        if self.layer in ("last", "-1"):
            return asdict(self) | {"layer": "last"}
        return asdict(self) | {"layer": int(self.layer), "name_suffix": f"-layer-{int(self.layer)}"}

"""The objectives that a settings file can name. To add a built-in one, write its file and give it a line here."""

from pathlib import Path

from phasetrace.errors import InputError
from phasetrace.training.objectives.base import Objective
from phasetrace.user_code.imports import import_object

OBJECTIVES = {
    "ntp": "phasetrace.training.objectives.ntp:NTP",
    "sft": "phasetrace.training.objectives.sft:SFT",
    "dpo": "phasetrace.training.objectives.dpo:DPO",
    "star": "phasetrace.training.objectives.star:STaR",
    "reinforce": "phasetrace.training.objectives.reinforce:REINFORCE",
    "grpo": "phasetrace.training.objectives.grpo:GRPO",
}


def find_objective(name: str, folder: Path) -> type[Objective]:
    """Return the class of a built-in objective, or a user's `file.py:Class`, which is looked for in `folder` first."""
    if ":" not in (reference := OBJECTIVES.get(name.lower(), name)):
        raise InputError(f"[objective] needs a name, one of: {', '.join(OBJECTIVES)}, or file.py:Class for your own.")
    objective_class = import_object(reference, folder)
    # Python does not allow issubclass with a protocol that has attributes.
    if not (isinstance(objective_class, type) and Objective in objective_class.__mro__):
        raise InputError(f"{name} is not a subclass of Objective, or of an objective such as SFT.")
    return objective_class

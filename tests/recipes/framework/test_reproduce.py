"""How a reproduction is stored and resumed."""

import json
import shutil
from pathlib import Path

from phasetrace import reproduce


def test_changed_settings_or_fewer_seeds_make_an_analogue_that_is_kept_apart(tmp_path):
    changed = reproduce("toy-phases", tmp_path, settings={"steps": 40})
    picked = reproduce("toy-phases", tmp_path, seeds=[2])
    reproduce("toy-phases", tmp_path, seeds=[3])
    assert {claim.verdict for claim in changed + picked} == {"not run"}
    assert (changed[0].analogue, changed[9].analogue, picked[1].analogue) == ("disagrees", "agrees", "agrees")
    stored = [json.loads(path.read_text()) for path in (tmp_path / "claims").iterdir()]
    assert sorted((record["settings"]["steps"], record["seeds"][0]) for record in stored) == [
        (40, 0),
        (300, 2),
        (300, 3),
    ]


def test_a_reproduction_of_format_1_resumes_in_place_with_the_same_claims(tmp_path):
    fixture = Path(__file__).parents[2] / "fixtures" / "reproduction-format-1"
    folder = shutil.copytree(fixture, tmp_path / "run")
    reproduce("toy-phases", folder, seeds=[0], settings={"steps": 3})
    (before,), (after,) = ([json.loads(file.read_text()) for file in run.glob("claims/*")] for run in (fixture, folder))
    for key in ("label", "seeds", "settings"):
        assert after[key] == before[key]
    for old, new in zip(before["claims"], after["claims"][: len(before["claims"])], strict=True):
        # A measured rounding error differs between processors.
        assert old | {"measured": None} == new | {"measured": None}

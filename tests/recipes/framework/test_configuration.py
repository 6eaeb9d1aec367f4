"""The checks of a recipe's name, scale, seeds, data and settings."""

import pytest

from phasetrace.recipes.framework.configuration import configure_recipe
from phasetrace.recipes.framework.recipe import Evidence


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["parity-treshold"], "Choose one of"),
        (["parity", "--scale", "huge"], "laptop or paper"),
        (["parity", "--set", "bitz=4"], "Did you mean bits"),
        (["parity", "--set", "steps=0"], "steps should be"),
        (["parity", "--seeds", "1,1"], "different whole numbers"),
        (["parity", "--data", "sciq=builtin"], "does not read sciq"),
        (["ablation", "--data", "sciq=absent.jsonl"], "There is no file"),
        (["ablation", "--seeds", "1"], "takes no --seeds"),
        (["ablation", "--set", "models=[]"], "models"),
        (["parity-threshold", "--set", "shares=[]"], "shares"),
        (["math-rl", "--set", 'tasks=["gsm"]'], "gsm8k"),
        (["math-rl", "--set", "p_long=[1]"], "between 0 and 1"),
        (["math-rl", "--set", "p_long=[0.1, 0.2]"], "go together"),
    ],
)
def test_a_wrong_call_leaves_no_trace(tmp_path, cli, arguments, message):
    result = cli("reproduce", *arguments, "--out", tmp_path / "run")
    assert result.status == 2 and message in result.err and not (tmp_path / "run").exists()


def test_a_verdict_on_the_users_data_says_so():
    configured = configure_recipe("ablation", "paper", None, {"probe": "builtin"}, {})
    assert "given for probe" in configured.judge(Evidence("", "", "", "rule", True)).rule


def test_a_new_version_of_a_recipe_trains_in_a_folder_of_its_own():
    configured = configure_recipe("parity", "laptop", None, {}, {})
    assert (configured.label, configured.folder) == ("parity", "parity-v2")


def test_what_only_paper_scale_can_test_is_not_run_and_has_no_analogue(tmp_path, cli):
    result = cli("reproduce", "post-training", "--data", "probe=builtin", "--seeds", "0", "--out", tmp_path, "--json")
    assert result.status == 0 and "does not use --data probe and --seeds" in result.err
    others = [row for row in result.json() if "softmax" not in row["claim"]]
    assert {(row["verdict"], row["measured"], row["analogue"]) for row in others} == {("not run", None, None)}
    assert len(others) == len(result.json()) - 1 and (tmp_path / "report.html").exists()

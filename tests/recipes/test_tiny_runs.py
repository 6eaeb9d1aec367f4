"""Every recipe's code at tiny sizes. Paper scale fetches tiny models under the real names from a stand-in hub."""

import json
from types import SimpleNamespace

import pytest

from phasetrace import PhasetraceError, Run, Scratch, reproduce
from phasetrace.data.probes.builtin_texts import standard_library_prose
from phasetrace.models.from_scratch import new_model, new_tokenizer
from phasetrace.models.tokenization.chat_template import PLAIN_TEMPLATE
from phasetrace.recipes.framework.catalogue import load_recipe
from phasetrace.recipes.geometry.support import pretraining_laptop_scale
from phasetrace.recipes.rl.support.word_problems import word_problems

pytestmark = pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")


PARITY = {"bits": 6, "layers": 1, "width": 16, "steps": 4, "batch_size": 8, "rl_steps": 1, "test_size": 8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("data"), [text[:400] for _, text in standard_library_prose()][:300]
    sums, wrong = word_problems(40, 2), {f"distractor{index}": f"gas {index}" for index in (1, 2, 3)}
    sets = {
        "probe": [{"text": text} for text in texts],
        "other-probe": [{"text": text} for text in texts[::-1]],
        "sciq": [{"question": text[:30], "correct_answer": text[30:38], "support": "", **wrong} for text in texts[:12]],
        "triviaqa": [{"question": text[:30], "answer": text[30 : 36 + index]} for index, text in enumerate(texts[:14])],
        "hh": [
            {name: f"\n\nHuman: {text[:20]}\n\nAssistant: {name}" for name in ("chosen", "rejected")}
            for text in texts[:30]
        ],
        "alpaca": [{"instruction": text[:20], "input": "", "output": text[20:40]} for text in texts[:30]],
        **dict.fromkeys(("gsm8k", "math", "amc23"), sums[:4]),
        **dict.fromkeys(("gsm8k-train", "math-train"), sums[4:]),
    }
    for name, rows in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {name: folder / f"{name}.jsonl" for name in sets} | {"corpus": folder / "probe.jsonl"}


@pytest.fixture
def publish(hub, tmp_path, data):
    scratch = Scratch("gpt_neox", layers=2, width=64, vocabulary=300, context=1024)
    tokenizer = new_tokenizer(scratch, None, lambda: data["probe"].read_text().splitlines())
    tokenizer.chat_template = PLAIN_TEMPLATE

    def publish_revisions(repo, *revisions):
        for revision in revisions or ["main"]:
            folder = tmp_path / "models" / repo / revision
            new_model(scratch, tokenizer, 1024, sum(map(len, hub.repos.values()))).save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            hub.publish(repo, revision, folder)
        return folder

    return publish_revisions


def tiny_run(name, out, settings, scale="paper", **options):
    claims = reproduce(name, out, scale=scale, seeds=[0], settings=settings, **options)
    assert {claim.verdict for claim in claims} == {"not run"} and Run.open(out).status == "finished"
    assert "<figure" in (out / "report.html").read_text()
    return claims


@pytest.mark.slow
def test_parity_resumes_and_workers_change_nothing(tmp_path):
    settings = PARITY | {"steps": 52}
    first = tiny_run("parity", tmp_path / "a", settings)
    weights = {path: path.stat().st_mtime_ns for path in (tmp_path / "a").rglob("model.safetensors")}
    assert (
        tiny_run("parity", tmp_path / "a", settings) == first == tiny_run("parity", tmp_path / "b", settings, workers=2)
    )
    assert weights and weights == {path: path.stat().st_mtime_ns for path in weights}


@pytest.mark.parametrize(
    ("name", "settings", "count"),
    [
        (
            "noisy-traces",
            PARITY | {"rates": [0.5], "problems": 8, "samples": 4, "rounds": 1, "round_samples": 16, "round_steps": 1},
            7,
        ),
        ("geometry-intervention", {"layers": 1, "width": 16, "steps": 2, "checkpoints": 1, "problems": 4}, 6),
        ("compression-causes", {"steps": 4, "probe_texts": 50, "checkpoints": 3}, 8),
        ("parity-threshold", PARITY | {"shares": [0.25, 0.5]}, 4),
        (
            "parity-protocols",
            PARITY | {"longer_steps": 5, "length_penalties": [0.4]},
            7,
        ),
        (
            "multiplication",
            {
                "digits": 2,
                "hard_digits": 3,
                "layers": 1,
                "width": 16,
                "mlp": 16,
                "steps": 2,
                "hard_steps": 2,
                "batch_size": 4,
                "rl_steps": 1,
                "train_size": 100,
                "test_size": 4,
            },
            3,
        ),
    ],
)
def test_the_generated_tasks(tmp_path, name, settings, count):
    assert len(tiny_run(name, tmp_path, settings)) == count


def test_ablation_and_its_dry_run(tmp_path, hub, publish, data, cli):
    publish("EleutherAI/pythia-1b")
    (plan,) = cli("reproduce", "ablation", "--scale", "paper", "--dry-run", "--json").json()
    assert (
        plan["downloads"][0]["bytes"] > 10**5 and plan["downloads"][1]["bytes"] is None and not hub.weight_downloads()
    )
    claims = tiny_run("ablation", tmp_path / "run", {"models": ["EleutherAI/pythia-1b"], "max_tokens": 16}, data=data)
    assert [claim.analogue for claim in claims] == ["disagrees"] * 2 + [None] * 5


@pytest.mark.parametrize("scale", ["laptop", "paper"])
def test_math_rl(tmp_path, publish, data, scale):
    for repo in load_recipe("math-rl").settings[scale].models:
        publish(repo)
    sizes = {
        "sft_steps": 2,
        "batch_size": 8,
        "starts": [1.0],
        "rl_steps": 2,
        "prompts": 2,
        "group_size": 2,
        "test_size": 4,
        "max_new_tokens": 6,
        "forecast_samples": 4,
    }
    claims = tiny_run(
        "math-rl", tmp_path / "run", sizes | {"p_long": [0.5] * (1 + (scale == "paper"))}, scale, data=data
    )
    assert [claim.measured is not None for claim in claims] == [True] * 4 + [scale == "paper"] * 6


def test_pretraining_phases_on_published_series(tmp_path, publish, data):
    from phasetrace import build_index

    last = publish("EleutherAI/pythia-1b", *(f"step{step}" for step in (0, 1, 8, 64, 1000)))
    publish("allenai/OLMo-2-0425-1B", *(f"stage1-step{step}-tokens1B" for step in (0, 300, 1000, 2000, 9000)))
    # The questions come from the first texts, and would be left out if the corpus held them.
    corpus = [json.loads(line)["text"] for line in data["probe"].read_text().splitlines()[20:]]
    build_index(corpus, last, tmp_path / "pile")
    sizes = {"pythia": ["1b"], "small_pythia": [], "olmo": ["1b"], "probe_texts": 80, "max_tokens": 8, "questions": 12}
    claims = tiny_run("pretraining-phases", tmp_path / "run", sizes, data=data | {"pile-index": tmp_path / "pile"})
    unmeasured = ("below 1B", "10,000 texts", "6.9b", "12b")
    assert all((claim.measured is None) == any(part in claim.claim for part in unmeasured) for claim in claims)


@pytest.mark.slow
def test_pretraining_phases_on_models_of_its_own(tmp_path, data, monkeypatch):
    sizes = {"probe_texts": 60, "steps": 8, "narrow": 16, "checkpoints": 4}
    claims = tiny_run("pretraining-phases", tmp_path / "run", sizes, "laptop", data=data)
    assert "by the paper's rule" in next(claim.measured for claim in claims if "alignment rises" in claim.claim)

    # A stream of other text is read, and never stands for the text that was trained on.
    streamed = [SimpleNamespace(value=text[400:900]) for _, text in standard_library_prose()]
    monkeypatch.setattr(pretraining_laptop_scale, "Corpus", lambda *_: streamed)
    with pytest.raises(PhasetraceError, match="other settings"):
        tiny_run("pretraining-phases", tmp_path / "run", sizes, "laptop")
    monkeypatch.undo()
    assert tiny_run("pretraining-phases", tmp_path / "run", sizes, "laptop", data=data) == claims


def test_post_training(tmp_path, publish, data):
    stages = [f"allenai/Llama-3.1-Tulu-3-8B-{stage}" for stage in ("SFT", "DPO")]
    for repo in ("allenai/OLMo-2-0425-1B", "meta-llama/Llama-3.1-8B", *stages):
        publish(repo)
    publish("allenai/Llama-3.1-Tulu-3.1-8B", "step_40", "step_80")
    sizes = {"held_out": 4, "sft_steps": 4, "batch_size": 2, "probe_texts": 80, "probe_tokens": 8}
    sizes |= {"problems": 1, "samples": 2, "small_k": 1, "large_k": 2}
    claims = tiny_run("post-training", tmp_path / "run", sizes, data=data)
    assert all(claim.measured and "none" not in claim.measured for claim in claims if "win rate" not in claim.claim)

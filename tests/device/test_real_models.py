"""Models from the hub on the device. `make gpu-check` leaves these out, since it runs offline."""

import pytest

from phasetrace import LM, Geometry, trace
from phasetrace.data.probes.probe_texts import read_probe

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")]


def test_pythia_with_no_options(tmp_path, device, public_data):
    run = trace(
        "EleutherAI/pythia-70m",
        Geometry(public_data / "c4/c4_sample.jsonl", max_tokens=64),
        tmp_path,
        keep_downloads=True,
    )
    assert next(row["value"] for row in run.rows() if row["metric"] == "rankme") == pytest.approx(243.7, rel=0.005)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.parametrize("dtype", ["float32", "tf32", "bfloat16"])
def test_no_shortcut_is_dropped(device, public_data, name, dtype):
    lm, texts = LM.load(name, dtype=dtype), read_probe(str(public_data / "c4/c4_sample.jsonl"), limit=6).texts
    prompts = [text[: 60 * number] for number, text in enumerate(texts, 1)]
    lm.features(texts), lm.logprobs(prompts, prompts), lm.sample(prompts, 2, max_new_tokens=3)
    assert len(lm.self_checks.outcomes) == 6 and set(lm.self_checks.outcomes.values()) == {"used"}

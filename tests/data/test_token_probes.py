import json

import datasets
import numpy as np
import pandas
import pytest
import torch

from phasetrace import LM, Geometry, Loss, PhasetraceError, PhasetraceWarning, trace
from phasetrace.measures.stored_probe import prepare_probe, source_or_probe
from phasetrace.runs.storage.inputs import Inputs

from support import plain, tiny

IDS = np.random.default_rng(0).integers(0, 90, (40, 8))
ROWS = [{"input_ids": [0, 0, *row], "attention_mask": [0, 0, *[1] * 8]} for row in IDS.tolist()]


def read(source, dtype=None, limit=None):
    return prepare_probe(Inputs(None), "probe", source_or_probe(source, limit, None, 8), limit, None, 8, dtype)


def test_every_form_of_the_same_ids_is_the_same_probe(tmp_path):
    expected = read(IDS).texts
    assert sorted(expected) == sorted(map(tuple, IDS.tolist())) and read(IDS, limit=5).texts == expected[:5]
    stream = np.append(IDS, [1, 2, 3])
    stream.astype(np.uint16).tofile(tmp_path / "val.bin")
    stream.astype(np.uint16).tofile(tmp_path / "raw.npy")
    np.save(tmp_path / "rows.npy", IDS)
    np.save(tmp_path / "stream.npy", stream.astype(np.uint32))
    header = np.array([20240520, 1, len(stream), *[0] * 253], np.int32)
    (tmp_path / "llmc.bin").write_bytes(header.tobytes() + stream.astype(np.uint16).tobytes())
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    (tmp_path / "lists.json").write_text(json.dumps(IDS.tolist()))
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "rows.parquet")
    pandas.DataFrame(ROWS).to_csv(tmp_path / "rows.csv")
    files = list(tmp_path.iterdir())
    (tmp_path / "shards").mkdir()
    for name, part in [("val_2.bin", IDS[:9]), ("val_10.bin", IDS[9:])]:
        part.astype(np.uint16).tofile(tmp_path / "shards" / name)
    table = datasets.Dataset.from_list(ROWS)
    in_memory = [torch.tensor(IDS), IDS.tolist(), list(IDS), stream, stream.tolist(), ROWS, table, table[:]]
    for source in [*files, tmp_path / "shards", *in_memory]:
        assert read(source).texts == expected, source


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_wider_ids_are_never_read_in_halves(tmp_path, dtype):
    (IDS * 1500).astype(dtype).tofile(tmp_path / "val.bin")
    with pytest.raises(PhasetraceError, match="--token-dtype"):
        read(tmp_path / "val.bin")
    assert read(tmp_path / "val.bin", dtype).texts == read(IDS * 1500).texts


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (IDS.astype(float), "whole numbers"),
        (IDS.reshape(2, 20, 8), r"shape \(2, 20, 8\)"),
        (IDS - 100, "is no token id"),
        ([[1, 2], "a b"], "has both"),
        ([[1, 2], [1.5]], "text 2: the text is neither"),
        (np.arange(9), "too few for two texts of 8"),
    ],
)
def test_what_is_no_probe_of_ids_is_refused(source, cause):
    with pytest.raises(PhasetraceError, match=cause):
        read(source)


def test_splits_are_not_pooled_and_padding_is_pointed_out(tmp_path):
    for name in ("train.bin", "val.bin"):
        IDS.astype(np.uint16).tofile(tmp_path / name)
    with pytest.raises(PhasetraceError, match="several splits"):
        read(tmp_path)
    with pytest.warns(PhasetraceWarning, match="40 of the 40 rows"):
        read(np.pad(IDS, [(0, 0), (0, 3)]))


@pytest.mark.parametrize("measure", [Geometry, Loss])
def test_an_id_outside_the_vocabulary_is_named(tmp_path, measure):
    ids = plain.IDS.copy()
    ids[6, 2] = 777
    np.save(tmp_path / "ids.npy", ids)
    with pytest.raises(PhasetraceError, match=r"ids.npy, row 7: the id 777 is outside the model's vocabulary of 24"):
        measure(tmp_path / "ids.npy")(LM(plain.model()))


@pytest.mark.filterwarnings("ignore::phasetrace.PhasetraceWarning")
def test_ids_give_the_rows_of_their_texts_and_need_no_tokenizer(tmp_path):
    texts, folder = tiny.texts(40), tiny.save(tmp_path / "model")
    expected = plain.curve(trace(folder, Geometry(texts), tmp_path / "texts"))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    run = trace(folder, Geometry(tiny.tokenizer()(texts)["input_ids"], robustness=True), tmp_path / "ids")
    rankme = next(row["value"] for row in run.rows() if (row["variant"], row["metric"]) == ("last", "rankme"))
    assert rankme == pytest.approx(expected[None], rel=1e-5)
    # The run's own copy serves the next command.
    assert trace(folder, Geometry(robustness=True), run).rows() == run.rows()

import numpy as np
import pandas
import pytest
import safetensors.torch
import torch

from phasetrace import PhasetraceError, PhasetraceWarning, read_features

MATRIX = np.random.default_rng(0).integers(-40, 40, (6, 3)) / 8
FRAME = pandas.DataFrame(MATRIX)
WRITERS = {
    "a.npy": lambda path: np.save(path, MATRIX),
    "a.safetensors": lambda path: safetensors.torch.save_file({"x": torch.tensor(MATRIX), "ids": torch.ones(6)}, path),
    "half.safetensors": lambda path: safetensors.torch.save_file({"x": torch.tensor(MATRIX).bfloat16()}, path),
    "wide.parquet": lambda path: FRAME.add_prefix("f").to_parquet(path),
    "lists.parquet": lambda path: pandas.DataFrame({"id": range(6), "vector": list(MATRIX)}).to_parquet(path),
    "bare.csv": lambda path: np.savetxt(path, MATRIX, delimiter=","),
    "numbered.csv": lambda path: FRAME.to_csv(path, index=False),
    "indexed.csv": lambda path: FRAME.to_csv(path),
    "german.csv": lambda path: FRAME.add_prefix("f").to_csv(path, sep=";", decimal=",", index=False),
    "bare-german.csv": lambda path: FRAME.to_csv(path, sep=";", decimal=",", index=False, header=False),
    "titled.csv": lambda path: path.write_text("Features, layer 3\n" + FRAME.add_prefix("f").to_csv(sep=";")),
    "a.csv.gz": lambda path: FRAME.to_csv(path, encoding="utf-16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_matrix(tmp_path, name):
    WRITERS[name](tmp_path / name)
    np.testing.assert_array_equal(read_features(tmp_path / name), MATRIX)


def test_labels_are_left_out_aloud(tmp_path):
    FRAME.add_prefix("f").assign(id=range(6), text="some words here").to_csv(tmp_path / "a.csv", index=False)
    with pytest.warns(PhasetraceWarning, match="labels, not features: 'id' and 'text'"):
        np.testing.assert_array_equal(read_features(tmp_path / "a.csv"), MATRIX)


def test_one_of_several_tensors_must_be_chosen(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(2, 2), "b": torch.tensor(MATRIX)}, tmp_path / "a.safetensors")
    with pytest.raises(PhasetraceError, match=r"--key\. It holds a and b"):
        read_features(tmp_path / "a.safetensors")
    np.testing.assert_array_equal(read_features(tmp_path / "a.safetensors", key="b"), MATRIX)


def test_a_pickle_is_never_opened(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], dtype=object))
    with pytest.raises(PhasetraceError, match="pickles are never opened"):
        read_features(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2,3\n4,5\n6,7,8\n", "line 2: 2 cells, where other rows have 3"),
        ("1,2,3\n4,,5\n6,7,8\n", "line 2, column 2: the value is missing"),
        ("", "fewer than two rows"),
    ],
)
def test_a_damaged_csv_is_named_by_line(tmp_path, content, cause):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(PhasetraceError, match=cause):
        read_features(tmp_path / "a.csv")


@pytest.mark.filterwarnings("ignore:.*row numbers")
@pytest.mark.parametrize(
    "options", [{"index_label": False}, {"header": False}, {"index_label": "sample"}, {"index": False}]
)
def test_row_and_column_numbers_are_never_features(tmp_path, options):
    matrix = np.random.default_rng(0).standard_normal((20, 4))
    pandas.DataFrame(matrix, columns=[1, 2, 3, 4]).to_csv(tmp_path / "a.csv", **options)
    np.testing.assert_array_equal(read_features(tmp_path / "a.csv"), matrix)

import numpy as np
import pytest

from support.ngrams import number_tokenizer


@pytest.fixture(scope="session")
def numbers(tmp_path_factory):
    return number_tokenizer(tmp_path_factory.mktemp("numbers") / "tokenizer.json", 600)


@pytest.fixture
def documents():
    generator = np.random.default_rng(0)
    return [(generator.zipf(1.5, generator.integers(1, 60)) % 600).tolist() for _ in range(80)]

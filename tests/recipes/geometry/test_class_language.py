"""The generated language of `compression-causes`."""

import numpy as np
import pytest

from phasetrace.recipes.geometry.support.class_language import ClassLanguage


@pytest.mark.parametrize("is_skewed", [True, False])
def test_classes_follow_the_table_and_tokens_their_frequencies(is_skewed):
    language = ClassLanguage(32, is_skewed, seed=0)
    sequences = language.draw(40_000, 5)
    # A class that is drawn at random is the table's one time in eight.
    assert np.mean(language.next_class(sequences[:, :-1]) == sequences[:, -1] % 8) == pytest.approx(0.7375, abs=0.01)
    counts = np.bincount(sequences.ravel(), minlength=32)[::8]
    expected = 1 / np.array([1, 9, 17, 25]) if is_skewed else np.ones(4)
    assert counts / counts.sum() == pytest.approx(expected / expected.sum(), abs=0.01)

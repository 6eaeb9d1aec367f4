"""Long spans of a corpus in other texts, against brute force."""

import numpy as np
import pytest

from phasetrace import build_index
from phasetrace.ngram.text.copied_spans import find_copied_spans

from support.ngrams import as_texts, count


@pytest.mark.parametrize("least", [1, 3, 6])
def test_copied_tokens_equal_brute_force(tmp_path, numbers, documents, least):
    index = build_index(iter(as_texts(documents)), numbers, tmp_path / "index", shard_tokens=700)
    generator = np.random.default_rng(1)
    texts = [
        [*first[:9], *generator.integers(600, size=2).tolist(), *second[-7:]]
        for first, second in zip(documents[:12], documents[12:], strict=False)
    ]
    found = find_copied_spans(index, [*as_texts(texts), ""], least)
    starts = [[at for at in range(len(ids) - least + 1) if count(documents, ids[at : at + least])] for ids in texts]
    assert found.copied.tolist() == [*(len({at + step for at in row for step in range(least)}) for row in starts), 0]
    assert found.tokens.tolist() == [*map(len, texts), 0] and found.longest[0].tokens >= 9
    for span in found.longest:
        ids = list(map(int, span.text.split()))
        assert span.count == count(documents, ids) and all(
            count([documents[source.document]], ids) for source in span.documents
        )

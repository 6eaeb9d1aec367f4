import copy
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phasetrace import NgramIndex, PhasetraceError, build_index

from support import letters
from support.ngrams import as_texts, count, suffix_used, write_by_hand

A, B, C, D, E, X, Z = range(1, 8)
# Ids whose order as bytes is not their order as numbers, and that look like a part of a separator.
AWKWARD = {1: [0, 1, 2, 254], 2: [0, 1, 255, 256, 0xFF00, 0xFFFE], 4: [0, 1, 256, 0xFFFF, 0x10000, 0xFFFFFFFE]}


@pytest.fixture
def abc(tmp_path, numbers):
    return build_index(as_texts([[A, B, C], [A, B, D], [X, B, E]]), numbers, tmp_path / "index")


def test_the_worked_example(abc):
    result = abc.matches([[Z, A, B], [Z, A, B], [Z, B], [Z]], [[C], [E], [E], [B]])
    assert [match.probabilities.tolist() for match in result] == [[1 / 2], [0], [1 / 3], [3 / 12]]
    assert [match.suffix_lengths[0] for match in result] == [2, 2, 1, 0]
    assert (abc.tokens, abc.documents) == (9, 3)


def test_no_match_crosses_documents(abc):
    assert abc.counts([[C, A], [C], []]).tolist() == [0, 1, 12]
    (after,) = abc.next_tokens([[B, C]])
    assert (after.ids.size, after.suffix_length, after.suffix_count) == (0, 2, 1)


def test_a_fixed_n_does_not_back_off(abc):
    result = abc.probabilities([[A, B], [Z, B], [B]], [[E], [E], [E]], n=3)
    np.testing.assert_array_equal(np.concatenate(result), [0, np.nan, 1 / 3])
    assert abc.probabilities([[A, B]], [[E]], n=2)[0] == 1 / 3


@st.composite
def cases(draw):
    width = draw(st.sampled_from([1, 2, 4]))
    ids = st.sampled_from(AWKWARD[width][: draw(st.integers(2, 6))] if draw(st.booleans()) else AWKWARD[width][-2:])
    shards = draw(st.lists(st.lists(st.lists(ids, max_size=40), min_size=1, max_size=5), min_size=1, max_size=4))
    known = st.sampled_from([document for shard in shards for document in shard])
    stretch = st.builds(
        lambda before, whole, after: before + whole + after, st.lists(ids, max_size=6), known, st.lists(ids, max_size=6)
    )
    queries = draw(st.lists(st.tuples(stretch, st.integers(0, 30)), min_size=1, max_size=4))
    return width, shards, [(ids[:cut], ids[cut:]) for ids, cut in queries], draw(st.none() | st.integers(1, 6))


@settings(max_examples=150)
@given(cases())
def test_every_query_agrees_with_brute_force(case):
    width, shards, pairs, n = case
    documents, (contexts, continuations) = [ids for shard in shards for ids in shard], zip(*pairs, strict=True)
    with tempfile.TemporaryDirectory() as scratch:
        folders = [write_by_hand(Path(scratch) / "a", shards[:2], width)]
        folders += [write_by_hand(Path(scratch) / "b", shards[2:], width)] if shards[2:] else []
        index = NgramIndex.open(folders)
        assert index.counts(contexts).tolist() == [count(documents, ids) for ids in contexts]
        for (context, continuation), result in zip(pairs, index.matches(contexts, continuations, n=n), strict=True):
            used = [
                suffix_used(documents, context + continuation[:position], n) for position in range(len(continuation))
            ]
            assert result.suffix_lengths.tolist() == list(map(len, used))
            assert result.suffix_counts.tolist() == [count(documents, ids) for ids in used]
            assert result.counts.tolist() == [
                count(documents, [*suffix, w]) for suffix, w in zip(used, continuation, strict=True)
            ]
        for context, result in zip(contexts, index.next_tokens(contexts, n=n), strict=True):
            used = suffix_used(documents, context, n)
            expected = {token: total for token in AWKWARD[width] if (total := count(documents, [*used, token]))}
            assert dict(zip(result.ids.tolist(), result.counts.tolist(), strict=True)) == expected
            assert (result.suffix_length, result.suffix_count) == (len(used), count(documents, used))
            assert result.probabilities.tolist() == sorted(
                (total / result.suffix_count for total in expected.values()), reverse=True
            )


def test_threads_and_batching_change_nothing(tmp_path, numbers, documents):
    build_index(as_texts(documents[:40]), numbers, tmp_path / "index", shard_tokens=300)
    single, several = (NgramIndex.open(tmp_path / "index", threads=threads) for threads in (1, 4))
    texts = documents * 5
    together = several.probabilities([ids[:3] for ids in texts], [ids[3:] for ids in texts])
    alone = single.probabilities(
        [ids[:position] for ids in texts for position in range(3, len(ids))], [[w] for ids in texts for w in ids[3:]]
    )
    assert len(alone) > 8000
    np.testing.assert_array_equal(np.concatenate(together), np.concatenate(alone))


def test_a_distribution_wider_than_the_room_for_it(tmp_path):
    index = NgramIndex.open(write_by_hand(tmp_path / "index", [[[token] for token in range(17_000)]]))
    (result,) = index.next_tokens([[]])
    assert result.ids.tolist() == list(range(17_000)) and result.probabilities.sum() == pytest.approx(0.5)


def test_arrays_tensors_and_nothing_are_queries_too(abc):
    assert abc.probabilities(np.array([[A, B]], np.uint16), torch.tensor([[C]]))[0].tolist() == [0.5]
    assert [chances.size for chances in abc.probabilities([[], [A]], [[A], []])] == [1, 0]
    assert abc.probabilities([], []) == abc.next_tokens([]) == abc.counts([]).tolist() == []


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        ([A, B], [C, D], "a list of token ids for each"),
        (["a b"], ["c"], "use `encode`"),
        ([[1.5]], [[1]], "token ids"),
        ([[A]], [[B], [C]], "one continuation for each"),
        ([[-100]], [[A]], "-100 is no token"),
        ([[A]], [[65535]], "65535 is no token"),
        ([[A]], [[65536 + B]], "is no token"),
    ],
)
def test_what_is_not_a_token_is_refused(abc, contexts, continuations, message):
    with pytest.raises(PhasetraceError, match=message):
        abc.probabilities(contexts, continuations)


def test_a_copy_maps_the_files_itself(tmp_path, numbers):
    index = build_index(["1 2 3"], numbers, tmp_path / "index")
    copies = [pickle.loads(pickle.dumps(index)), copy.deepcopy(index)]
    del index
    assert [clone.counts(clone.encode(["2 3"]))[0] for clone in copies] == [1, 1]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_continuation_under_sentencepiece_has_the_ids_that_it_has_in_the_corpus(tmp_path, legacy):
    words = letters.save(tmp_path / "words", letters.sentencepiece(legacy))
    index = build_index(["the cat ran"], words, tmp_path / "index")
    context, continuation, whole = index.encode(["the cat", " ran", "the cat ran"])
    assert context + continuation == whole

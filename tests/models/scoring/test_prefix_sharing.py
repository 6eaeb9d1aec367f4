"""How sequences are laid out in forward passes."""

from hypothesis import given
from hypothesis import strategies as st

from phasetrace.models.scoring.prefix_sharing import PassLimits, pad_rows, plan_passes, tree_attention_mask
from phasetrace.models.tokenization.tokens import Tokens


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=2, max_size=10),
    st.integers(1, 40),
    st.sampled_from([1, 2]),
)
def test_in_any_layout_each_scored_token_sees_exactly_its_own_past(texts, budget, together):
    sequences = [Tokens(ids, range(len(ids) // 2, len(ids))) for ids in texts[: len(texts) // 2 * 2]]
    wanted = [(index, text.ids[:end], text.ids[end]) for index, text in enumerate(sequences) for end in text.scored]
    found = {}
    for batch in plan_passes(sequences, PassLimits(budget, 4, 30, 64), together):
        ids, positions = pad_rows([row.ids for row in batch.rows]), pad_rows([row.positions for row in batch.rows])
        visible = tree_attention_mask(batch.rows)
        for place, owner, node, target in zip(batch.places, batch.owners, batch.nodes, batch.targets, strict=True):
            row, column = divmod(node, batch.width)
            assert positions[row][visible[row, column]].tolist() == list(range(visible[row, column].sum()))
            found[place] = (owner, ids[row][visible[row, column]].tolist(), target)
        assert together == 1 or set(batch.owners) == set(batch.owners ^ 1)
    assert [found[place] for place in range(len(wanted))] == wanted


def test_a_group_pays_for_its_prompt_once():
    group = [Tokens([*range(50), 60 + index, 7, 0], range(50, 53)) for index in range(8)]
    (batch,) = plan_passes(group, PassLimits(1024, 24, 1024, 576))
    assert (len(batch.rows), batch.width) == (1, 50 + 8 * 2)

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phasetrace.data.formats.json_values import MAX_DEPTH, json_value
from phasetrace.errors import InputError

ANY_TEXT = st.text(st.characters(exclude_categories=()))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(ANY_TEXT, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(VALUES)
def test_a_line_is_read_as_the_standard_parser_reads_it(value):
    line = json.dumps(value) + "\n"
    assert repr(json_value("a.jsonl", "line 1", line)) == repr(json.loads(line))


def test_raw_tabs_and_half_an_emoji_are_text():
    assert json_value("a.jsonl", "line 1", '{"a": "b\tc", "d": "\\ud83d"}') == {"a": "b\tc", "d": "\ud83d"}


def test_a_line_may_be_nested_up_to_the_limit():
    assert json_value("a.jsonl", "line 1", "[" * MAX_DEPTH + "1" + "]" * MAX_DEPTH)
    with pytest.raises(InputError, match="line 1: JSON nested deeper"):
        json_value("a.jsonl", "line 1", "[" * (MAX_DEPTH + 1) + "1" + "]" * (MAX_DEPTH + 1))

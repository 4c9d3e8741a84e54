"""Values as JSON."""

import json
import math
from types import MappingProxyType

import pytest

from rollwright.runs.files import to_compact_json, to_json


@pytest.mark.parametrize(("number", "text"), [(1.5, "1.5"), (math.nan, "null"), (-math.inf, "null")])
def test_any_mapping_is_an_object_and_what_json_lacks_is_null_or_described(number, text):
    value = MappingProxyType({"a": (MappingProxyType({"b": number}), b"xy")})
    assert to_json(value) == f'{{"a": [{{"b": {text}}}, "<2 bytes>"]}}'


@pytest.mark.parametrize("text", ["é\n\u2028\0", "half of a pair: \ud83d"])
def test_compact_json_is_one_line_that_reads_back_the_same(text):
    value = {text: [text, 10**30, 0.1, 1e-300, 1.0, math.inf, None, True]}
    encoded = to_compact_json(value)
    assert repr(json.loads(encoded)) == repr(value)
    assert b"\n" not in encoded

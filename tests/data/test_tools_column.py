import json

import pytest

from rollwright import InputError
from rollwright.contracts.functions import prompt_of

PARAMETERS = {"type": "object", "properties": {"a": {"anyOf": [{"type": "string"}], "default": None}}}
FUNCTION = {"name": "f", "description": "", "parameters": PARAMETERS}
SCHEMA = {"type": "function", "function": FUNCTION}
FROM_PARQUET = {
    "type": "object",
    "properties": {"a": {"anyOf": [{"type": "string", "items": None}], "default": None}, "b": None},
}


def read(tools):
    return prompt_of({"prompt": "a", "tools": tools}).tools


@pytest.mark.parametrize(
    "tools",
    [
        [SCHEMA],
        [FUNCTION],
        json.dumps([SCHEMA]),
        str([SCHEMA]),
        [json.dumps(SCHEMA)],
        [{"name": "f", "input_schema": PARAMETERS}],
        [FUNCTION | {"parameters": FROM_PARQUET}],
    ],
    ids=range(7),
)
def test_schemas_are_read_in_each_usual_form(tools):
    assert read(tools) == (SCHEMA,)


def test_another_column_of_that_name_is_left_alone_and_damaged_schemas_are_refused():
    assert [read(each) for each in (None, "[hammer]", ["hammer"], [{"name": "hammer"}], 3)] == [()] * 5
    for damaged in (str([SCHEMA])[:-2], json.dumps([SCHEMA])[:-2], [SCHEMA, 3]):
        with pytest.raises(InputError, match="row:1 must hold schemas in its column 'tools'"):
            read(damaged)

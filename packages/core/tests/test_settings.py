import pytest

from recloop.core import LoopSettings, UserError
from recloop.core.settings import parse_assignment


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.b=3", {"a": {"b": 3}}),
        ("a=[1, 2]", {"a": [1, 2]}),
        ("a=adam", {"a": "adam"}),
        ('a."b.c"=x="y', {"a": {"b.c": 'x="y'}}),
    ],
)
def test_parse_assignment_returns_nested_dict(text, expected):
    assert parse_assignment(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("log.every_step=3", "unknown setting log.every_step; did you mean log.every_steps"),
        ("missing.deep=3", "unknown setting missing.deep"),
        ("steps=0", "steps = 0: Input should be greater than 0"),
        ("checkpoint.every_s=nan", "checkpoint.every_s"),
        ("steps", "section.key=value"),
    ],
)
def test_load_invalid_setting_names_key(text, message):
    with pytest.raises(UserError, match=message):
        LoopSettings.load(parse_assignment(text))


def test_replace_overrides_only_specified_keys():
    settings = LoopSettings.load({"log": {"every_steps": 2, "progress": False}, "steps": 1})
    changed = settings.replace({"log": {"every_steps": 3}})
    assert (changed.steps, changed.log.every_steps, changed.log.progress) == (1, 3, False)

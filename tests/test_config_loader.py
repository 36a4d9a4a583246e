"""Parsing and validation of settings."""

from dataclasses import asdict

import pytest

from sparkcf.config_loader import ROOT_SECTION, SECTIONS, get_section_fields, get_settings_class, load_config
from sparkcf.errors import UserError
from sparkcf.models.registry import ALGORITHM_NAMES
from sparkcf.settings.config import Config

NAMED_SECTIONS = [section for section in (*SECTIONS, *ALGORITHM_NAMES) if section != ROOT_SECTION]


def test_load_config_without_settings_returns_defaults():
    assert load_config() == load_config({}) == Config()


def test_load_config_dotted_keys_tables_and_text_are_equivalent():
    from_keys = load_config({"als.rank": 8, "als.reg": 0.5, "explain": True, "events.weights.view": 0.25})
    from_tables = load_config({"als": {"rank": 8, "reg": 0.5}, "explain": True, "events": {"weights": {"view": 0.25}}})
    from_text = load_config({"als.rank": "8", "als.reg": "5e-1", "explain": "true", "events.weights": "{view = 0.25}"})

    assert from_tables == from_keys
    assert from_text.algorithms == from_keys.algorithms
    assert from_text.events == from_keys.events
    assert from_text.explain is True
    assert from_text.algorithms["als"].rank == 8
    assert from_text.events.weights == {"view": 0.25}


@pytest.mark.parametrize("value", ["cart,buy", "cart, buy,", '["cart", "buy"]', "[cart, buy]", ["cart", "buy"]])
def test_load_config_list_in_any_syntax_becomes_tuple(value):
    assert load_config({"events.seen": value}).events.seen == ("cart", "buy")


@pytest.mark.parametrize("value", ["", "[]", []])
def test_load_config_empty_list_differs_from_unset(value):
    assert load_config({"events.seen": value}).events.seen == ()


@pytest.mark.parametrize(
    ("value", "expected"), [("007", "007"), ("true", "true"), ('"a b"', "a b"), ("[x]", "[x]"), (4, "4")]
)
def test_load_config_string_setting_stays_string(value, expected):
    assert load_config({"events.target": value}).events.target == expected


def test_load_config_table_and_dotted_entries_are_merged():
    config = load_config({"events.weights": "{cart = 2}", "events.weights.page.view": "0.1"})
    assert config.events.weights == {"cart": 2, "page.view": 0.1}


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("als.rnak", "Did you mean 'als.rank'"),
        ("alss.rank", "Did you mean 'als.rank'"),
        ("sed", "Did you mean 'seed'"),
        ("als.zzz", "Known: als.rank"),
        ("als.rank.x", "unknown setting"),
        ("als", "unknown setting"),
        ("overrides", "unknown setting"),
        ("", "unknown setting"),
    ],
)
def test_load_config_unknown_key_raises(key, message):
    with pytest.raises(UserError, match=message):
        load_config({key: "1"})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("als.rank", "0"),
        ("als.rank", 1.5),
        ("als.rank", "many"),
        ("als.reg", "nan"),
        ("als.reg", float("inf")),
        ("seed", 2**32),
        ("engine", "gpu"),
        ("events.weights", "{view"),
        ("events.weights.view", -1),
        ("recommend.category", "genre"),
    ],
)
def test_load_config_invalid_value_raises_with_key(key, value):
    section = key.split(".")[0]
    with pytest.raises(UserError, match=f"bad value for '{section}") as error:
        load_config({key: value})
    assert key in str(error.value)


@pytest.mark.parametrize("section", NAMED_SECTIONS)
def test_section_defaults_and_tuning_bounds_pass_validation(section):
    defaults = get_settings_class(section)()
    section_fields = get_section_fields(section)
    default_values = {name: value for name, value in asdict(defaults).items() if name in section_fields}

    config = load_config({section: default_values})
    actual = getattr(config, section) if section in SECTIONS else config.algorithms.get(section, defaults)
    assert actual == defaults
    for name, field in section_fields.items():
        for bound in field.metadata["tune"] or ():
            algorithm_settings = load_config({f"{section}.{name}": bound}).algorithms[section]
            assert getattr(algorithm_settings, name) == bound

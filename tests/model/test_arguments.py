import pytest

from airflow_iceberg_provider.model.arguments import flag, moment, positive_integer, texts
from airflow_iceberg_provider.model.errors import InvalidArgument


def test_a_boolean_that_comes_as_text_keeps_its_meaning():
    assert not any(flag(value, "x") for value in (False, "False", " false\n", "0", 0, "", None))
    assert all(flag(value, "x") for value in (True, "True", "TRUE", "1", 1))
    with pytest.raises(InvalidArgument, match="x must be one of"):
        flag("{{ params.x }}", "x")


@pytest.mark.parametrize(
    ("given", "expected"), [("[]", ()), (' ["a", "b"]\n', ("a", "b")), ("[12]", ("[12]",)), ("['a", ("['a",))]
)
def test_only_a_rendered_list_of_strings_is_read_as_a_list(given, expected):
    assert texts(given, "x") == expected


@pytest.mark.parametrize("given", [float("inf"), "Infinity", "nan", 0, "many"])
def test_a_count_must_be_a_finite_number(given):
    with pytest.raises(InvalidArgument, match="x must be"):
        positive_integer(given, "x")


@pytest.mark.parametrize("given", [1712011510123, "1712011510123", 1712011510, "0001-01-01T00:00:00+05:00"])
def test_an_epoch_number_or_a_time_before_the_calendar_is_refused(given):
    with pytest.raises(InvalidArgument, match="x must be a date or a time"):
        moment(given, "x")


@pytest.mark.parametrize("given", ["20260301", "20260301T000000", "2026-03-01 00:00:00 UTC", "2026-03-01T01:00+01:00"])
def test_a_time_is_read_as_airflow_and_bigquery_print_it(given):
    assert moment(given, "x").isoformat() == "2026-03-01T00:00:00+00:00"

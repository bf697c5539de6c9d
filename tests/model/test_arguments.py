import pytest

from airflow_iceberg_provider.model.arguments import flag, texts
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

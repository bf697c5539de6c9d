import pytest

from airflow_iceberg_provider.model.errors import InvalidArgument
from airflow_iceberg_provider.model.sql import dotted_names, is_script, quote_string, single_statement


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("DELETE t WHERE true;\r\n-- done; really\n", False),
        ("INSERT t VALUES (';', \"\\\";\", '''a';\n''', `;`) /* ; */ # ;", False),
        (r"SELECT r'\';'", False),
        ("INSERT t VALUES (1); INSERT t VALUES (2)", True),
        ("SELECT '--'; SELECT 2", True),
        ("/* go */ call lake.proc()", True),
        ("EXECUTE IMMEDIATE 'a; b'", True),
    ],
)
def test_a_script_is_told_from_a_statement(sql, expected):
    assert is_script(sql) is expected


def test_a_statement_loses_only_its_ending():
    assert single_statement("SELECT ';' -- a\nFROM `t` ; -- b", "sql") == "SELECT ';' -- a\nFROM `t`"


def test_table_names_are_found_outside_strings_and_comments():
    sql = "/* FROM no.x */ DELETE FROM `p`.lake.t WHERE a.b IN (SELECT 'FROM no.y' FROM my-p.d.u)"
    assert dotted_names(sql) == ["`p`.lake.t", "my-p.d.u"]


def test_half_a_surrogate_pair_is_refused():
    with pytest.raises(InvalidArgument, match="surrogate"):
        quote_string("\ud800")

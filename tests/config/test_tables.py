"""Prompts in .csv and .tsv files."""

import csv
import io
import json

import pytest

from jetspec.reasons import Refusal

TOOLS = [{"type": "function", "function": {"name": "f"}}]
RECORDS = [
    {"prompt": 'Say "hi", twice;\nthen go', "system_prompt": "Be brief.", "temperature": 0.7},
    {"prompt": "Caf\u00e9?", "max_tokens": 9, "tools": TOOLS},
]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("name", "encoding"), [("p.csv", "utf-8-sig"), ("P.TSV", "utf-16")])
def test_a_table_means_what_its_records_would(read, delimiter, name, encoding):
    rows = [
        ["Export of today"],
        ["ID", "Prompt ", "System Prompt", "TEMPERATURE", "max-tokens", "tools", ""],
        [1, RECORDS[0]["prompt"], "Be brief.", "0,7" if delimiter == ";" else 0.7, "", "", ""],
        [""] * 7,
        [2, RECORDS[1]["prompt"], "", "", "9.0", json.dumps(TOOLS), ""],
    ]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    found = read(text.getvalue().encode(encoding), name)
    assert found == read(json.dumps(RECORDS))
    assert (found.format, found.left.fields, found.left.records) == ("table", {"id"}, 1)


def test_one_column_needs_no_quotes(read):
    assert read('prompt\ndock,then wait\n"a; b"\n', "p.csv") == read("dock,then wait\na; b")


def test_a_cell_may_hold_a_conversation(read):
    assert read('messages\n"[{""role"": ""user"", ""content"": ""a""}]"', "p.csv") == read("a")


def test_a_row_that_does_not_fit_the_header_is_skipped(read):
    found = read("prompt,kind\na,chat\nb, and more,chat\ncut", "p.csv")
    assert (found.total, found.left.records) == (1, 2)


@pytest.mark.parametrize(
    ("text", "line"),
    [("1,a\n2,b\n", 1), ('id,prompt\n1,"a\n2,b\n', 2), ("prompt,Prompt\na,b\n", 1)],
)
def test_a_table_that_cannot_be_read_is_refused_by_line(read, text, line):
    with pytest.raises(Refusal, match=f"line {line} "):
        read(text, "p.csv")


@pytest.mark.parametrize(
    ("last", "total"), [("Gesamt,30", 2), ("Gesamt,31", 3), ("Go to the dock now.,30", 3)]
)
def test_a_last_row_of_totals_is_skipped_and_counted(read, last, total):
    found = read(f"prompt,max_tokens\nLeft,10\nRight,20\n{last}\n\n", "a.csv")
    assert (found.total, found.left.records) == (total, 3 - total)


@pytest.mark.parametrize("ids", [(1, 2, 3), (1, 2, 3, 4), (0, 1, 2, 3), (10, 20, 30, 40)])
def test_a_row_that_only_happens_to_be_a_sum_is_a_prompt(read, ids):
    rows = "".join(f"{number},Go to {number}\n" for number in ids)
    assert read(f"id,prompt\n{rows}", "a.csv").total == len(ids)

import csv
from pathlib import Path

import pytest

from project.data.formats.tables import read_table, write_table
from project.errors import UserError

COLUMNS = {"path": ["path", "file name"], "label": ["label"], "split": ["split"]}
ROWS = [{"path": "a b.jpg", "label": "é, x"}, {"path": "007.jpg", "label": "1"}]


def read(content):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table("table.csv", COLUMNS, optional=["split"])


@pytest.mark.parametrize(
    "text",
    [
        'path,label\na b.jpg,"é, x"\n007.jpg,1\n',
        '\ufeffPATH,Label\r\na b.jpg,"é, x"\r\n007.jpg,1',
        "File_Name;label\ra b.jpg;é, x\r007.jpg;1\r",
        'label\tpath\tnote\né, x\ta b.jpg\n1\t007.jpg\t5" wide\n',
        'My labels, 2026\n\n path , label,\n,,\na b.jpg, "é, x",\n\n 007.jpg ,1,\n,,\n',
        "sep=;\npath;label\na b.jpg;é, x\n007.jpg;1\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert [row for _, row in read(text)] == ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,label\na.jpg,x,y\n", "line 2: 3 cells"),
        ('path,label\na.jpg,"x\nb.jpg,y\n', "quotes"),
        ('path,label\na.jpg,"x\nb.jpg,12"\n', "further rows"),
        ("a.jpg,x\n", "needs a header"),
        ("path,label,Label\na.jpg,x,y\n", "two columns"),
        ("path,label\n", "no rows"),
        ("path,label\né,x\n".encode("cp1252"), "UTF-8"),
        ("path,label\né,x\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_table_names_the_cause(content, cause):
    with pytest.raises(UserError, match=cause):
        read(content)


@pytest.mark.parametrize("last", ['the 12" pizza', 'a pizza of 12"'])
def test_a_stray_quote_between_tabs_is_text(last):
    labels = [row["label"] for _, row in read(f'path\tlabel\na\t"stop sign\nb\t"a ""cat"""\nc\t{last}\n')]
    assert labels == ['"stop sign', 'a "cat"', last]


def test_a_quoted_value_may_have_a_line_break():
    assert read('path\tlabel\na\t"two\nlines"\n') == [(3, {"path": "a", "label": "two\nlines"})]


def test_written_text_stays_text():
    write_table("out.csv", ["a", "b", "c"], [["=1+1", -2, "plain"]])
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[1] == ["'=1+1", "-2", "plain"]

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qiskit_learnobs import limits
from qiskit_learnobs.limits import MAX_TABLE_BYTES, MAX_TABLE_COLUMNS
from qiskit_learnobs.tables import Dialect, load_dataset
from qiskit_learnobs.tables.reading import open_table

LENGTH = [round(1.5 + 0.37 * i, 2) * (-1) ** i for i in range(24)]
MASS = [950.0 + 35 * (i * 7 % 24) for i in range(24)]
SITE = ["north", "south", "east"] * 8
KIND = ["oak", "elm"] * 12
HEADER = ["length", "mass", "site", "kind"]
ROWS = [[str(a), f"{b:.0f}", c, d] for a, b, c, d in zip(LENGTH, MASS, SITE, KIND, strict=True)]


def text(rows=ROWS, separator=",", header=HEADER, end="\n"):
    return "".join(separator.join(row) + end for row in ([header] if header else []) + rows)


def changed(column, change, rows=ROWS):
    return [[change(cell) if j == column else cell for j, cell in enumerate(row)] for row in rows]


def inserted(line, at=5):
    lines = text().splitlines(keepends=True)
    return "".join([*lines[:at], line + "\n", *lines[at:]])


def grouped(mark):
    return lambda cell: f"{int(cell):,}".replace(",", mark)


COMMAS = changed(0, lambda cell: cell.replace(".", ","))
SAVED_AS = {
    "clean": text(),
    "byte-order mark": "\ufeff" + text(),
    "windows": text(end="\r\n"),
    "old mac": text(end="\r"),
    "no last newline": text().rstrip(),
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "bars": text(separator="|"),
    "aligned": text(separator="   ", end="  \n  "),
    "doubled tabs": text(separator="\t").replace("\tnorth", "\t\tnorth"),
    "space after commas": text(separator=", "),
    "spaces around cells": text(separator=" , "),
    "all quoted": text([[f'"{cell}"' for cell in row] for row in ROWS]),
    "decimal commas": text(COMMAS, ";"),
    "quoted decimal commas": text(changed(0, '"{}"'.format, COMMAS)),
    "decimal commas and spaces": text(COMMAS, " "),
    "thousands points": text(changed(1, grouped("."), COMMAS), ";"),
    "thousands spaces": text(changed(1, grouped("\xa0"), COMMAS), ";"),
    "thousands commas": text(changed(1, grouped(",")), "\t"),
    "a mark for each column": text(changed(1, "{}.0".format, COMMAS), ";"),
    "exponents": text(changed(0, lambda cell: f"{float(cell):.4E}")),
    "true minus": text().replace("-", "−"),
    "ledger negatives": text(changed(0, lambda c: f"({c[1:]})" if c[0] == "-" else c)),
    "units": text(changed(0, "{} mm".format)),
    "currency": text(changed(1, "${}".format)),
    "title": "Trees of 2024\n\n" + text(),
    "padded title": "Trees,,,\n,,,\n" + text(),
    "title with commas": "Trees, north wood, 2024\n" + text(),
    "export details": "Exported,2024-01-31,,\nRows,24,,\n" + text(),
    "group names": "size,size,other,other\n" + text(),
    "sep line": "sep=;\n" + text(separator=";"),
    "numpy header": "# " + text(),
    "blank line": inserted(""),
    "line of spaces": inserted("   "),
    "empty row": inserted(",,,"),
    "wide empty row": inserted(",,,,,,,"),
    "empty rows below": text() + ",,,\n,,,\n\n",
    "trailing separator": text(end=",\n"),
    "trailing separator in the header": text(header=[*HEADER, ""]),
    "trailing separator below the header": text([[*row, ""] for row in ROWS]),
    "a row of units": inserted("mm,g,-,-", at=1),
    "the header again, under a title": inserted("South wood,,,\n" + ",".join(HEADER)),
    "single quotes": text(
        [[f"'{c}'" for c in row] for row in ROWS], header=[f"'{n}'" for n in HEADER]
    ),
    "totals": text() + "Total,32460,,\n",
    "one odd spelling": text().replace("oak", "OAK", 1).replace("east", "East.", 1),
}


@pytest.fixture
def save(tmp_path):
    def save(content, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        return path

    return save


def assert_is_the_table(data, names=HEADER):
    expected = dict(zip(names[:3], (LENGTH, MASS, SITE), strict=True))
    assert data.features.to_dict("list") == expected
    assert (data.target_name, data.target.tolist()) == (names[3], KIND)


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_gives_the_same_table(save, form):
    assert_is_the_table(load_dataset(save(SAVED_AS[form])))


@pytest.mark.parametrize("above", ["", "Trees\n", "Trees,,,\n", "# made by a script, in 2024\n"])
@pytest.mark.parametrize(("rows", "mark"), [(ROWS, ","), (COMMAS, ";"), (ROWS, " ")])
def test_without_a_header_the_first_row_is_data(save, above, rows, mark):
    data = load_dataset(save(above.replace(",,,", mark * 3) + text(rows, mark, header=None)))
    assert_is_the_table(data, ["0", "1", "2", "3"])
    assert any("line 1: above" in note for note in data.notes) == bool(above)


@pytest.mark.parametrize(
    ("content", "has_header"),
    [
        ("0,1,2,label\n" + "1.5,2.5,3.5,a\n" * 4, True),
        ("id,2019,2020,2021\n" + "7,2.5,3.5,1\n" * 4, True),
        ("colour,size\n" + "red,big\nblue,small\n" * 3, True),
        ("red,big\nblue,small\n" * 3, False),
        ("5more,2,a\n2,4,b\n3,2,a\n4,4,b\n" * 8, False),
        ("a,NA,?\n" + "b,1.5,2\n" * 4, False),
    ],
)
def test_headers_that_are_hard_to_tell(save, content, has_header):
    table = open_table(save(content))
    assert (table.has_header, len(table.lines)) == (has_header, content.count("\n") - has_header)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (inserted("1.5,950,oak"), "Line 6 has 3 cells where the table has 4"),
        (inserted("1,5,950,north,oak"), "Line 6 has 5 cells where the table has 4"),
        (inserted("1.5,950,oak", at=1), "Line 2 has 3 cells"),
        ("1.5,950\n" + text(header=None), "Line 1 has 2 cells"),
        (text() + "Source: the forestry office\n", "Line 26 has 1 cell where"),
        (inserted('1.5,950,"north,oak'), "Line 6 has a quotation mark that is not closed"),
        (text(header=HEADER[1:]), "The header has 3 names, but the rows from line 2 have 4"),
        (text(header=["a", "a", "b", "c"]), "names 'a' more than once"),
        (inserted("about 2,950,north,oak"), "line 6, column 'length': 'about 2' is not a number"),
        (inserted("inf,950,north,oak"), "line 6, column 'length': 'inf' is not a number below"),
        (inserted('"1,5",950,north,oak'), "'1,5' is not a number with a decimal point"),
        ("about 2,950.5,3.5,1\n" + "1.5,2.5,3.5,0\n" * 9, "--header or --no-header"),
        ("a;b\n1,234;x\n5,678;y\n", "'1,234' could be for decimals or thousands"),
        ("a;b;c;d\n" + "1,5;2.5;1.234;x\n" * 3, "'1.234' could be for decimals or thousands"),
        ("", "The file is empty"),
        (" \n\n", "The file is empty"),
        ("length,mass\n", "no row of data"),
        ("1.5\n2.5\n", "has one column"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00", "save it as CSV"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "save it as CSV"),
        (text().encode("utf-16"), "pass its --encoding"),
        (inserted("1.5,950,côte,oak").encode("cp1252"), r"not UTF-8 text \(line 6\)"),
        ("1," * MAX_TABLE_COLUMNS + "1\n", "limit of 20,000 columns"),
        (text() + "1," * 2**20, "a line past the limit"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_faulty_or_ambiguous_file_is_refused_with_the_cause(save, content, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(save(content))


def test_options_settle_what_is_ambiguous(save):
    path = save("a;b\n1,234;x\n5,678;y\n")
    for decimal, expected in (("comma", [1.234, 5.678]), ("point", [1234, 5678])):
        data = load_dataset(path, dialect=Dialect(decimal=decimal))
        assert data.features["a"].tolist() == expected
    assert_is_the_table(load_dataset(save(text(), "utf-16"), dialect=Dialect(encoding="utf-16")))
    path = save("0,1,2\n3,4,5\n4,4,6\n")
    assert len(open_table(path, Dialect(header=False)).lines) == 3
    assert len(open_table(path, Dialect(header=True)).lines) == 2
    data = load_dataset(
        save(inserted("-999,lost,north,oak")), dialect=Dialect(missing=("lost", "-999"))
    )
    assert data.features.loc[6, ["length", "mass"]].isna().all()
    with pytest.raises(ValueError, match="Unknown encoding 'utf-9'"):
        open_table(path, Dialect(encoding="utf-9"))


def test_limits_on_size(save, monkeypatch):
    path = save("a,b\n")
    with path.open("ab") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 512 MiB"):
        open_table(path)
    monkeypatch.setattr(limits, "MAX_TABLE_LINES", 20)
    with pytest.raises(ValueError, match="limit of 20 lines"):
        open_table(save(text()))


def test_a_fault_far_below_the_sampled_lines_is_found(save):
    with pytest.raises(ValueError, match="Line 4802 has 3 cells"):
        open_table(save(text(ROWS * 200) + "1.5,950,oak\n"))


def test_a_data_frame_is_read_like_a_file():
    frame = pd.DataFrame(dict(zip(HEADER, (LENGTH, MASS, SITE, KIND), strict=True)))
    assert_is_the_table(load_dataset(frame))
    assert_is_the_table(load_dataset(pd.DataFrame(frame.to_numpy())), ["0", "1", "2", "3"])


@given(
    cells=st.lists(st.text('ab,;\t"\n é', max_size=6), min_size=4, max_size=12),
    blanks=st.lists(st.sampled_from(["", "\n", "  \n"]), min_size=12, max_size=12),
    separator=st.sampled_from(",;\t"),
)
def test_rows_keep_their_cells_and_line_numbers(tmp_path_factory, cells, blanks, separator):
    stream, lines = io.StringIO(), []
    writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
    writer.writerow(["x", "note", "y"])
    for i, (cell, blank) in enumerate(zip(cells, blanks, strict=False)):
        stream.write(blank)
        lines.append(stream.getvalue().count("\n") + 1)
        writer.writerow([i + 0.5, f"<{cell}>", -i])
    path = tmp_path_factory.mktemp("table") / "table.csv"
    path.write_text(stream.getvalue(), "utf-8")
    frame = open_table(path).read()
    assert frame.index.tolist() == lines
    assert frame[1].tolist() == [f"<{cell}>" for cell in cells]
    np.testing.assert_array_equal(frame[0] - 0.5, -frame[2])

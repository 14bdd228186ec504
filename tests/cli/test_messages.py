import csv
import io

import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from qiskit_learnobs.cli.messages import to_csv


def test_formulas_become_text_and_numbers_stay_numbers():
    labels = ["=1+1", "+SUM(A1)", "-1+2", "@x", " =1", "-1", "-1.5e3", "-", "a=b"]
    written = to_csv(pd.DataFrame({"=name": labels, "value": -0.5}))
    quoted = ["'" + label for label in labels[:5]] + labels[5:]
    assert written == "'=name,value\n" + "".join(f"{label},-0.5\n" for label in quoted)


@given(st.lists(st.text('a,"\r\n=', max_size=5).map("x{}".format), min_size=1, max_size=5))
def test_any_text_stays_in_its_own_cell(cells):
    written = to_csv(pd.DataFrame({"a": cells, "b": cells}))
    assert list(csv.reader(io.StringIO(written, newline="")))[1:] == [[c, c] for c in cells]

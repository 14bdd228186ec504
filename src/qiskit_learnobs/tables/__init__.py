"""Tables as people save them: reading, encoding, and models that remember their columns."""

from qiskit_learnobs.tables.dataset import (
    TASKS,
    Dataset,
    hold_out,
    load_dataset,
    load_target,
    sample_rows,
)
from qiskit_learnobs.tables.reading import Dialect, check_size

# Lazy, so that an invalid file is rejected before scikit-learn is imported.
lazy from qiskit_learnobs.tables.model import TableEncoder, TableModel, learn_schema, read_like

__all__ = [
    "TASKS",
    "Dataset",
    "Dialect",
    "TableEncoder",
    "TableModel",
    "check_size",
    "hold_out",
    "learn_schema",
    "load_dataset",
    "load_target",
    "read_like",
    "sample_rows",
]

import re

import numpy as np

from qiskit_learnobs.measurement.usage import BillingRates


def test_estimates_match_published_billed_seconds(shared_data):
    text = (shared_data.parent / "qiskit-facts.md").read_text().replace(",", "")
    rows = re.findall(r"^\|[a-zA-Z ]+" + r"\| (\d+) " * 5 + r"\|$", text, re.MULTILINE)
    relative_errors = []
    for delay, jobs, bindings, executions, billed_seconds in np.array(rows, int):
        job_usage = BillingRates(delay * 1e-6).estimate_usage(bindings // jobs, executions // jobs)
        relative_errors.append(abs(job_usage.qpu_seconds * jobs / billed_seconds - 1))
    assert len(relative_errors) == 19
    assert np.median(relative_errors) <= 0.1


def test_qpu_seconds_are_rounded_up_and_include_circuit_duration():
    assert BillingRates().estimate_usage(1, 1).qpu_seconds == 3
    assert BillingRates(1e-6, duration=90e-6).estimate_usage(1, 10**6).qpu_seconds == 103
    assert BillingRates().estimate_usage(5, 0).qpu_seconds == 0

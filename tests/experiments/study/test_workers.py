import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pandas as pd
import pytest
import yaml
from distributed import LocalCluster

from qiskit_learnobs.experiments.study import run_study
from qiskit_learnobs.experiments.study.workers import Crash, on_cores


def wait_for_lines(path, count):
    deadline = time.monotonic() + 240
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_kill_9_loses_and_repeats_no_finished_task(small, tmp_path, records):
    small["seeds"] = 40
    path, folder = tmp_path / "study.yaml", tmp_path / "study.results"
    path.write_text(yaml.safe_dump(small))
    script = "import sys, qiskit_learnobs as q; q.run_study(sys.argv[1], workers=2)"
    command = [sys.executable, "-c", script, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        wait_for_lines(folder / "results.jsonl", 12)
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only when the workers have gone too
    before = (folder / "results.jsonl").read_bytes()
    assert before.count(b"\n") < 161
    table = run_study(path, workers=1)
    assert (folder / "results.jsonl").read_bytes().startswith(before)
    written = Counter((record["task"], record["test"]) for record in records(folder))
    assert (len(written), set(written.values())) == (160, {1})
    pd.testing.assert_frame_equal(table, run_study(small, workers=1), check_exact=True)


def test_a_call_that_kills_its_process_stops_no_other():
    def square(number):
        return os._exit(1) if number == 3 else number**2

    results = list(on_cores(square, range(9), 2))
    assert sorted(number for number, _ in results) == list(range(9))
    assert [number for number, result in results if isinstance(result, Crash)] == [3]
    assert all(result == number**2 for number, result in results if number != 3)


def test_dask_gives_the_same_rows_though_a_worker_is_killed(small, tmp_path, records):
    small |= {"seeds": 15, "repeats": 2, "scoring": "roc_auc"}
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    # Even with no dashboard, the scheduler serves health checks, by default on port 8787.
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        lines_at_kill = []

        def kill():
            wait_for_lines(tmp_path / "results.jsonl", 12)
            os.kill(cluster.workers[0].pid, signal.SIGKILL)
            lines_at_kill.append((tmp_path / "results.jsonl").read_bytes().count(b"\n"))

        killer = threading.Thread(target=kill, daemon=True)
        killer.start()
        table = run_study(small, tmp_path, scheduler=cluster.scheduler_address)
        killer.join()
    assert lines_at_kill[0] < 1 + len(records(tmp_path)) == 121
    pd.testing.assert_frame_equal(table, run_study(small, workers=1), check_exact=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers must be"),
        ({"scheduler": ""}, "scheduler must be an address"),
        ({"workers": 2, "scheduler": "x"}, "not both"),
    ],
)
def test_bad_options_are_refused(options, message, small):
    with pytest.raises(ValueError, match=message):
        run_study(small, **options)

"""The figures in docs/studies.md.

usage: python -m benchmarks.studies [shipped|aer|workers|noise|plateaus|spectrum ...]
       python -m benchmarks.studies recorded FOLDER

FOLDER is that of benchmarks/measured.py. `recorded` leaves in studies/ the two files that
recorded_shots.yaml names.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import yaml
from sklearn.datasets import make_moons

from benchmarks.measured import load_fingerprint
from qiskit_learnobs import (
    Observables,
    QNNClassifier,
    layered_circuit,
    run_study,
    shots_needed,
    summarize,
)
from qiskit_learnobs.experiments.diagnostics import error_exponent, output_error, plateau_scan
from qiskit_learnobs.experiments.spectrum import variance_by_epoch
from qiskit_learnobs.plots import plot_gradient_variance

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
SHIPPED = yaml.safe_load((ROOT / "studies" / "shot_noise.yaml").read_text())
ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "NUMBA", "RAYON")}


def command(study, folder, *options, environment=None):
    """The seconds of a whole ``learnobs study``, start-up included, and its rows."""
    path = Path(folder) / "study.yaml"
    path.write_text(yaml.safe_dump(study, sort_keys=False))
    program = [Path(sys.executable).with_name("learnobs"), "study", path, *options]
    start = time.perf_counter()
    subprocess.run(program, check=True, stdout=subprocess.DEVNULL, env=environment)
    return time.perf_counter() - start, pd.read_csv(Path(folder) / "study.results" / "results.csv")


def shipped():
    with TemporaryDirectory() as folder:
        seconds, table = command(SHIPPED, folder)
        print(f"{table['score'].count()} fits in {seconds:.1f} s")
        print(f"a rerun with nothing missing: {command(SHIPPED, folder)[0]:.1f} s")
        shutil.copy(Path(folder) / "study.results" / "scores.png", IMAGES / "study_scores.png")
    shown = ["observable", "solver", "shots", "reached", "score", "low", "high", "fit_shots"]
    print(shots_needed(table, 0.93)[shown].round(3).to_string(index=False))
    print(f"baseline: {table['baseline_score'].mean():.3f}")


def recorded(source):
    data, devices = load_fingerprint(Path(source))
    study = yaml.safe_load((ROOT / "studies" / "recorded_shots.yaml").read_text())
    shots, labels = (ROOT / "studies" / study["data"][key] for key in ("measurements", "file"))
    data.save(shots)
    pd.DataFrame({"device": devices}).to_csv(labels, index=False)
    study["data"] |= {"measurements": str(shots), "file": str(labels)}
    with TemporaryDirectory() as folder:
        before = os.times()
        seconds, table = command(study, folder)
        cpu = sum(os.times()[2:4]) - sum(before[2:4])
        shutil.copy(Path(folder) / "study.results" / "scores.png", IMAGES / "study_recorded.png")
    print(f"{table['score'].count()} fits in {seconds:.1f} s, and {cpu:.1f} s of CPU")
    print(summarize(table)[["shots", "score", "low", "high", "baseline_score"]].round(3))


def aer():
    """Aer draws other samples, so agreement is within the intervals and not row by row."""
    sweep = SHIPPED["sweep"] | {"observable": ["local", "diagonal"], "shots": [4, 64]}
    ours, theirs = (
        summarize(
            run_study(SHIPPED | {"sweep": sweep, "model": SHIPPED["model"] | {"backend": name}})
        )
        for name in ("statevector", "aer_shots")
    )
    both = ours[["observable", "solver", "shots", "score", "low", "high"]].assign(
        aer=theirs["score"]
    )
    print(both.round(3).to_string(index=False))
    inside = theirs["score"].between(ours["low"], ours["high"])
    overlap = (theirs["low"] <= ours["high"]) & (ours["low"] <= theirs["high"])
    print(f"of {len(both)}: {overlap.sum()} intervals overlap, {inside.sum()} hold Aer's mean")
    print(f"largest difference of means: {(ours['score'] - theirs['score']).abs().max():.4f}")


def workers():
    runs = {}
    for count in (1, 2):
        with TemporaryDirectory() as folder:
            options = "--workers", str(count), "--no-plots"
            runs[count] = command(
                SHIPPED | {"seeds": 50}, folder, *options, environment=os.environ | ONE_THREAD
            )
        print(f"{count} worker(s): {len(runs[count][1])} fits in {runs[count][0]:.1f} s")
    print(f"speed-up {runs[1][0] / runs[2][0]:.2f}; same rows: {runs[1][1].equals(runs[2][1])}")


def noise():
    rng = np.random.default_rng(0)
    for family in (Observables.local(4, 2), Observables.diagonal(4, 2), Observables.full(4, 2)):
        point = rng.normal(size=(50, 4)), rng.normal(size=8), family.random(rng)
        for backend in ("statevector", "aer_shots"):
            errors = output_error(layered_circuit(4), family, *point, backend=backend, repeats=40)
            ratio = errors["measured"] / errors["predicted"]
            print(
                f"{family!r} on {backend}: exponent {error_exponent(errors):.3f}, "
                f"measured / predicted {ratio.min():.3f} to {ratio.max():.3f}"
            )


def plateaus():
    widths = range(4, 15, 2)
    scans = [plateau_scan(widths, 60, "global"), plateau_scan(widths, 2, 1, samples=2_000)]
    for scan in scans:
        factor = np.exp(np.polyfit(scan["qubits"], np.log(scan["variance"]), 1)[0])
        print(scan.to_string(index=False), f"\nvariance × {factor:.3f} per qubit")
    print(plateau_scan(100, 2, 1, samples=2_000).to_string(index=False))
    plot_gradient_variance(pd.concat(scans)).figure.savefig(IMAGES / "study_plateaus.png", dpi=200)
    plt.close()


def spectrum():
    runs = []
    for seed in range(10):
        model = QNNClassifier(
            "layered", num_qubits=4, observable="local", locality=1, random_state=seed
        )
        train = make_moons(200, noise=0.2, random_state=2 * seed)
        test = make_moons(1_000, noise=0.2, random_state=2 * seed + 1)
        runs.append(variance_by_epoch(model, *train, *test))
    print("medians of 10 seeds")
    print(pd.concat(runs).groupby("epoch").median().loc[[1, 5, 15, 30]].round(3).to_string())


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (shipped, aer, workers, noise, plateaus, spectrum)}
    IMAGES.mkdir(exist_ok=True)
    if sys.argv[1:2] == ["recorded"]:
        recorded(*sys.argv[2:])
    else:
        for name in sys.argv[1:] or PARTS:
            print(f"== {name}")
            PARTS[name]()

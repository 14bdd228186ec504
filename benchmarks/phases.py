"""Phases of matter from few shots: one learned setting, classical shadows, and a QCNN.

    python benchmarks/phases.py CACHE [ours shadows qcnn wider axes]

The ground states come from qiskit-machine-learning. They and each part's results are kept in the
folder CACHE. It prints the tables of docs/settings.md, and draws docs/images/phases-vs-shots.png.
"""

import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Operator, SparsePauliOp
from qiskit_machine_learning.datasets import phase_of_matter_data

from qiskit_learnobs import ObservableClassifier, Observables, QNNClassifier, measure

MODELS, SEEDS = ["heisenberg", "haldane", "annni", "cluster"], range(5)
PILOT_SHOTS, REPEATS = 2000, 5  # each test state is measured so many times, to steady the means
SHOTS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512]
WIDER = {12: 80, 16: 24}  # qubits: test states
PICTURE = Path(__file__).parents[1] / "docs" / "images" / "phases-vs-shots.png"


def states(cache, model, seed, qubits=8, sizes=(80, 160)):
    """Training states and labels, then test states and labels."""
    path = cache / f"{model}-{qubits}-{seed}.npz"
    if not path.exists():
        np.savez(path, *phase_of_matter_data(*sizes, qubits, model=model, one_hot=False, seed=seed))
    with np.load(path) as file:
        return list(file.values())


def score(model, test, y, paulis, shots, seed):
    data = measure(np.tile(test, (REPEATS, 1)), paulis, shots=shots, seed=1000 + seed)
    return model.score(data, np.tile(y, REPEATS))


def ours(cache, name, seed):
    train, y, test, truth = states(cache, name, seed)
    pilot, results = measure(train, "shadows", shots=PILOT_SHOTS, seed=seed), {}
    for observable, count, shots in [
        *(("chain", 1, shots) for shots in SHOTS[::3]),
        ("auto", 1, 8),
    ]:
        model = ObservableClassifier(observable, max_settings=count, predict_shots=shots)
        model.fit(pilot, y)
        accuracy = score(model, test, truth, model.settings_, shots, seed)
        results[f"{observable}, {count} × {shots}"] = accuracy
    return results


def shadows(cache, name, seed):
    train, y, test, truth = states(cache, name, seed)
    pilot = measure(train, "shadows", shots=PILOT_SHOTS, seed=seed)
    data, results = measure(test, "shadows", shots=SHOTS[-1], seed=1000 + seed), {}
    for shots in SHOTS:
        model = ObservableClassifier("chain", predict_shots=shots).fit(pilot, y)
        runs = range(min(REPEATS, SHOTS[-1] // shots))
        scores = [model.score(data.first_shots(shots, run * shots), truth) for run in runs]
        results[f"shadows, {shots}"] = np.mean(scores)
    return results


def qcnn_circuit(classes):
    """Shared two-qubit convolutions and poolings, down to a qubit for each class."""
    circuit, qubits = QuantumCircuit(8), list(range(8))

    def layer(pairs, angles):
        for a, b in pairs:
            for start in 0, 9:
                for place, (gate, qubit) in enumerate(product((circuit.rz, circuit.ry), (a, b))):
                    gate(angles[start + place], qubit)
                if not start:
                    circuit.rz(angles[4], a), circuit.rz(angles[5], b)
                    for place, gate in enumerate((circuit.rxx, circuit.ryy, circuit.rzz)):
                        gate(angles[6 + place], a, b)

    while True:
        for first in 0, 1:
            pairs = list(zip(qubits[first::2], qubits[first + 1 :: 2], strict=False))
            layer(pairs, ParameterVector(f"convolve{len(qubits)}_{first}", 13))
        if len(qubits) < 2 * classes:
            return circuit, qubits[:classes]
        layer(
            zip(qubits[::2], qubits[1::2], strict=True), ParameterVector(f"pool{len(qubits)}", 13)
        )
        qubits = qubits[1::2]


def qcnn(cache, name, seed):
    train, y, test, truth = states(cache, name, seed)
    circuit, read = qcnn_circuit(len(set(y)))
    z = Observables.fixed([SparsePauliOp.from_sparse_list([("Z", [q], 1)], 8) for q in read])
    model = QNNClassifier(circuit, observable=z, learning_rate=0.03, random_state=seed)
    model.set_params(max_epochs=60, early_stopping=False)
    results = {"QCNN, exact": model.fit(train, y).score(test, truth)}
    for shots in SHOTS:
        model.set_params(shots=shots)
        logits = model.decision_function(np.tile(test, (REPEATS, 1)))
        labels = model.classes_[(logits > 0) * 1 if logits.ndim == 1 else logits.argmax(axis=1)]
        results[f"QCNN, {shots}"] = np.mean(labels == np.tile(truth, REPEATS))
    return results


def wider(cache, name, seed):
    train, y, test, truth = states(cache, name, seed)
    family = Observables.chain(8, period=2)
    data, held_out = measure(train, family), measure(test, family)
    model = ObservableClassifier("chain").fit(data, y)
    results = {"exact, chain": model.score(held_out, truth)}
    results["exact, auto"] = ObservableClassifier().fit(data, y).score(held_out, truth)
    for qubits, size in WIDER.items():
        test, truth = states(cache, name, 100, qubits, (1, size))[2:]
        results[f"exact, {qubits} qubits"] = model.score(
            measure(test, family.resized(qubits)), truth
        )
    return results


def axes(cache, name, seed):
    """Even and odd qubits each get an axis in the XZ plane, chosen by training accuracy."""
    train, y, test, truth = states(cache, name, seed)
    found = {}
    for angles in product(range(0, 180, 30), range(0, 120, 30)):
        circuit = QuantumCircuit(8)
        for qubit in range(8):
            circuit.ry(-np.radians(angles[qubit % 2]), qubit)
        turn = Operator(circuit).data.T
        data = measure(train @ turn, ["Z" * 8], shots=256, seed=seed)
        model = ObservableClassifier("chain", predict_shots=8).fit(data, y)
        found[angles] = [
            score(model, rows @ turn, labels, ["Z" * 8], 8, seed)
            for rows, labels in ((train, y), (test, truth))
        ]
    upright = [scores for angles, scores in found.items() if not any(a % 90 for a in angles)]
    return {"axes, any": max(found.values())[1], "axes, X or Z": max(upright)[1]}


def shots_to_match(curve, accuracy):
    """Where a rising curve over SHOTS first reaches ``accuracy``; the last if it never does."""
    return 2 ** np.interp(accuracy, np.maximum.accumulate(curve), np.log2(SHOTS))


def draw(results):
    figure = Figure((11, 3.1), dpi=110, layout="constrained")
    lines = {"chain, 1 × {}": "one learned setting", "shadows, {}": "shadows"}
    lines["QCNN, {}"] = "QCNN with fixed Z"
    for ax, name in zip(figure.subplots(1, 4, sharey=True), MODELS, strict=True):
        for (key, label), marker in zip(lines.items(), "os^", strict=True):
            taken = [shots for shots in SHOTS if key.format(shots) in results]
            runs = np.array([results[key.format(shots)][name] for shots in taken])
            ax.plot(taken, runs.mean(axis=1), marker=marker, markersize=4, label=label)
            ax.fill_between(taken, runs.min(axis=1), runs.max(axis=1), alpha=0.15)
        ax.set_xscale("log", base=2)
        ax.set_xticks(SHOTS[::3], map(str, SHOTS[::3]))
        ax.set(title=name, xlabel="shots a test state")
        ax.grid(alpha=0.3)
    figure.axes[0].set_ylabel("test accuracy")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(PICTURE)


def main(cache, chosen):
    cache.mkdir(exist_ok=True)
    results = {}
    for part in ours, shadows, qcnn, wider, axes:
        path, seeds = cache / f"{part.__name__}.json", SEEDS[:2] if part is axes else SEEDS
        if part.__name__ in chosen or not chosen:
            runs = {name: [part(cache, name, seed) for seed in seeds] for name in MODELS}
            table = {
                key: {name: [run[key] for run in runs[name]] for name in MODELS}
                for key in runs[MODELS[0]][0]
            }
            path.write_text(json.dumps(table))
        results |= json.loads(path.read_text()) if path.exists() else {}
    means = {key: np.mean(list(rows.values()), axis=1) for key, rows in results.items()}
    print(f"{'':18}", *(f"{name:>10}" for name in [*MODELS, "mean"]))
    for key, row in means.items():
        print(f"{key:18}", *(f"{value:10.3f}" for value in [*row, row.mean()]))
    if {"shadows, 8", "auto, 1 × 8"} <= set(results):
        curves = np.transpose([means[f"shadows, {shots}"] for shots in SHOTS])
        for key in "chain, 1 × 8", "auto, 1 × 8":
            ratios = np.array(list(map(shots_to_match, curves, means[key], strict=False))) / 8
            overall = np.exp(np.log(ratios).mean())
            print(f"shadows need {ratios.round(1)} times the shots of {key}: {overall:.1f} overall")
        if "QCNN, 8" in results:
            draw(results)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

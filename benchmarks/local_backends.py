"""CPU time of the local backends, at a small size and at ten times the rows.

    python -m benchmarks.local_backends sampler      # untiled aer_noisy against Aer's SamplerV2
    python -m benchmarks.local_backends tiles        # tiled aer_noisy against bare Aer calls
    python -m benchmarks.local_backends release --baseline PATH_TO_A_CHECKOUT
    python -m benchmarks.local_backends profiles     # QNN.expectations on each profile

``release`` compares statevector_noisy and the exact training step with a checkout of release 0.2,
where that simulator is named aer_noisy. Each time is the lowest of several calls after a warm-up
call. Set OMP_NUM_THREADS=1 and OPENBLAS_NUM_THREADS=1 to read CPU time as wall-clock time.
"""

import argparse
import json
import time
from functools import partial
from math import ceil

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit, transpile
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.transpiler import Target
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors
from qiskit_aer.primitives import SamplerV2

from benchmarks.timing import (
    compare_checkouts,
    compare_functions,
    format_time,
    measure_cpu_seconds,
    print_header,
    print_row,
)
from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends import get_profile, tiles_of
from qiskit_learnobs.backends.aer import fake_backend

SHOTS = 1024
NOISY_SIZES = [(4, 100), (10, 2)]  # qubits of the paper's model, and the smaller row count
PROFILES = ("statevector", "statevector_noisy", "aer_statevector", "aer_shots", "aer_noisy")


def draw_arguments(qnn, row_count):
    """Return seeded inputs and weights for ``qnn``."""
    rng = np.random.default_rng(row_count)
    return rng.normal(size=(row_count, qnn.num_inputs)), rng.normal(size=qnn.num_weights)


def create_noisy_qnn(num_qubits, backend, tiling=True):
    """Return the paper's model with Z on each qubit, and the CPU seconds of its first call."""
    start = time.process_time()
    circuit, observables = layered_circuit(num_qubits), Observables.fixed_z(num_qubits, num_qubits)
    qnn = QNN(circuit, observables, backend=backend, shots=SHOTS, seed=0, tiling=tiling)
    qnn.expectations(*draw_arguments(qnn, 1))
    return qnn, time.process_time() - start


def get_parameter_columns(qnn, X, weights):
    """Return each parameter's values, one for each row of ``X``."""
    table = np.hstack([X, np.tile(weights, (len(X), 1))])
    return dict(zip([*qnn.inputs, *qnn.weights], table.T.tolist(), strict=True))


def prepare_sampler(qnn, device):
    """Return a function that samples one copy of the circuit with Aer's SamplerV2."""
    sampler = SamplerV2.from_backend(device, default_shots=SHOTS)
    (tile,) = tiles_of(qnn.circuit, device, tiling=False)
    measured = qnn.circuit.measure_all(inplace=False)
    circuit = transpile(measured, device, initial_layout=list(tile), seed_transpiler=0)
    return lambda columns: sampler.run([(circuit, columns)]).result()


def restrict_target(target, tile):
    """Return the gates and measurements of ``target`` on ``tile``, renumbered from 0."""
    indices = {qubit: index for index, qubit in enumerate(tile)}
    qubit_properties = [target.qubit_properties[qubit] for qubit in tile]
    restricted = Target(num_qubits=len(tile), dt=target.dt, qubit_properties=qubit_properties)
    for name in ("rz", "sx", "x", "cz", "measure"):
        properties = {
            tuple(indices[qubit] for qubit in qubits): value
            for qubits, value in target[name].items()
            if set(qubits) <= set(tile)
        }
        restricted.add_instruction(target.operation_from_name(name), properties)
    return restricted


def build_noise_model(target):
    """Return the gate and readout errors that NoiseModel.from_backend gives ``target``."""
    model = NoiseModel(basis_gates=["rz", "sx", "x", "cz"])
    for name, qubits, error in basic_device_gate_errors(target=target):
        model.add_quantum_error(error, name, qubits)
    for qubits, error in basic_device_readout_errors(target=target):
        model.add_readout_error(error, qubits)
    return model


def prepare_tiles(qnn, device):
    """Return a function that only calls AerSimulator.run, once for each tile."""
    tiles, runs = tiles_of(qnn.circuit, device), []
    for tile in tiles:
        target, qubits = restrict_target(device.target, tile), list(range(len(tile)))
        transpiled = transpile(qnn.circuit, target=target, initial_layout=qubits, seed_transpiler=0)
        circuit = QuantumCircuit(transpiled.qubits, ClassicalRegister(len(tile)))
        circuit.compose(transpiled, inplace=True)
        circuit.measure(qubits, qubits)
        runs.append((AerSimulator(noise_model=build_noise_model(target)), circuit))

    def run_tiles(columns):
        options = {"parameter_binds": [columns], "shots": ceil(SHOTS / len(tiles)), "memory": True}
        for simulator, circuit in runs:
            result = simulator.run(circuit, **options).result()
            if not result.success:
                raise RuntimeError(result.status)

    return run_tiles


def compare_with_aer(options, tiling):
    """Print aer_noisy against Aer itself. The set-up time is that before the first timed call."""
    device = fake_backend(get_profile("aer_noisy").device)
    title, prepare = ("bare Aer", prepare_tiles) if tiling else ("`SamplerV2`", prepare_sampler)
    print_header("qubits", "rows", "`aer_noisy`", title, "time / Aer's", "set-up, ours / Aer's")
    for num_qubits, small_row_count in NOISY_SIZES:
        qnn, our_setup = create_noisy_qnn(num_qubits, "aer_noisy", tiling)
        start = time.process_time()
        run_aer = prepare(qnn, device)
        run_aer(get_parameter_columns(qnn, *draw_arguments(qnn, 1)))
        setup = f"{our_setup:.1f} s / {time.process_time() - start:.1f} s"
        for scale in options.scales:
            X, weights = draw_arguments(qnn, small_row_count * scale)
            columns = get_parameter_columns(qnn, X, weights)
            sides = partial(qnn.expectations, X, weights), partial(run_aer, columns)
            ours, aer = compare_functions(sides, options.repeats)
            times = format_time(ours), format_time(aer)
            print_row(num_qubits, f"{len(X):,}", *times, f"{ours / aer:.2f}", setup)


def run_exact_step(qnn, X, weights, parameters):
    """Compute the gradient of the outputs' sum of squares."""
    qnn.backward(X, weights, parameters, 2 * qnn.forward(X, weights, parameters))


def time_builtin_simulators(noisy_profile, scales):
    """Return CPU seconds by the title of each case."""
    cases = {}
    for num_qubits, small_row_count in NOISY_SIZES:
        qnn, _ = create_noisy_qnn(num_qubits, noisy_profile)
        for scale in scales:
            X, weights = draw_arguments(qnn, small_row_count * scale)
            title = f"noisy, {num_qubits} qubits, {len(X):,} rows"
            cases[title] = partial(qnn.expectations, X, weights)
    qnn = QNN(layered_circuit(4), Observables.local(4, 2))
    for scale in scales:
        X, weights = draw_arguments(qnn, 20 * scale)
        step = partial(run_exact_step, qnn, X, weights, qnn.observables.random(0))
        cases[f"exact step, 4 qubits, {len(X):,} rows"] = step
    for function in cases.values():
        function()
    return dict(zip(cases, compare_functions(cases.values(), repeats=3), strict=True))


def compare_with_release(options):
    """Print the built-in simulators against those of ``options.baseline``."""
    command = ["-m", "benchmarks.local_backends", "release", "--scales", *map(str, options.scales)]
    current, baseline = ([*command, "--worker", n] for n in ("statevector_noisy", "aer_noisy"))
    compare_checkouts(current, options.baseline, baseline, options.repeats)


def compare_profiles(options):
    """Print the time of ``QNN.expectations`` for several models on each profile."""
    feature_map_and_ansatz = zz_feature_map(4, 1).compose(real_amplitudes(4, reps=3))
    models = [
        ("paper's model, 4 qubits", layered_circuit(4), Observables.local(4, 4), 100),
        ("paper's model, 10 qubits", layered_circuit(10), Observables.local(10, 10), 2),
        (
            "`zz_feature_map`, `real_amplitudes`, 4 qubits",
            feature_map_and_ansatz,
            Observables.from_paulis(["ZZZZ"]),
            20,
        ),
    ]
    print_header("model", "rows", *(f"`{profile}`" for profile in PROFILES))
    for title, circuit, observables, small_row_count in models:
        qnns = [QNN(circuit, observables, backend=profile, seed=0) for profile in PROFILES]
        for qnn in qnns:
            qnn.expectations(*draw_arguments(qnn, 1))
        for scale in options.scales:
            X, weights = draw_arguments(qnns[0], small_row_count * scale)
            times = [measure_cpu_seconds(partial(qnn.expectations, X, weights)) for qnn in qnns]
            print_row(title, f"{len(X):,}", *map(format_time, times))


def main():
    comparisons = {
        "sampler": partial(compare_with_aer, tiling=False),
        "tiles": partial(compare_with_aer, tiling=True),
        "release": compare_with_release,
        "profiles": compare_profiles,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("--baseline", metavar="PATH_TO_A_CHECKOUT", help="required by release")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="row multipliers")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--worker", metavar="NOISY_PROFILE", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(time_builtin_simulators(options.worker, options.scales)))
    elif (options.comparison == "release") != bool(options.baseline):
        parser.error("--baseline is required by release, and applies to no other comparison")
    else:
        comparisons[options.comparison](options)


if __name__ == "__main__":
    main()

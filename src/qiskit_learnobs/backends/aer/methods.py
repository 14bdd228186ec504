"""The choice of Aer's simulation method, where the user left it open, and its expected time."""

from typing import Any, NamedTuple

from qiskit import QuantumCircuit
from qiskit_aer import AerSimulator

from qiskit_learnobs import limits
from qiskit_learnobs.arrays import Array
from qiskit_learnobs.backends.aer.experiment import AerCircuit

MPS = "matrix_product_state"
CLIFFORD_METHODS = ("stabilizer", "extended_stabilizer")
_MAX_STATEVECTOR_QUBITS = 26
_MAX_NOISY_STATEVECTOR_QUBITS = 20
_MIN_EXACT_MPS_QUBITS = 17  # below, a statevector is about as fast, and more precise
_MAX_PROBED_BOND = 32
_DEFAULT_TRUNCATION_THRESHOLD = 1e-16  # Aer's


class Method(NamedTuple):
    """Options for ``AerSimulator.run``, and the estimated seconds for one row.

    Attributes:
        is_per_shot: Whether Aer simulates each shot separately, with a seed of its own.
    """

    options: dict[str, Any]
    seconds: float
    is_per_shot: bool = False


def select_method(
    simulator: AerSimulator, circuit: AerCircuit, angles: Array, shots: int, is_noisy: bool
) -> Method:
    """Select the fastest method, unless ``simulator`` names one.

    Args:
        simulator: Its options other than "automatic" are never overridden.
        circuit: The component to simulate.
        angles: Its angles, shaped (rows, angles). The last row is used to probe its entanglement.
        shots: The shots for each row, or 0 for exact values without noise.
        is_noisy: Whether a noise model applies.

    Raises:
        ValueError: If the component is too wide and too deep for any method, or has an instruction
            that the named method lacks.
    """
    width, gate_count = len(circuit.qubits), len(circuit.component.operations) + 1
    is_per_shot = is_noisy or circuit.is_dynamic or "reset" in circuit.names
    repeats = max(shots, 1) if is_per_shot else 1
    amplitude_seconds = 4.5e-9 if is_noisy else 1e-9  # choosing a Kraus operator takes more passes
    seconds = {
        "statevector": repeats * gate_count * (7e-7 + amplitude_seconds * 2 ** min(width, 60)),
        "density_matrix": (repeats if circuit.is_dynamic else 1)
        * gate_count
        * (5e-6 + 3e-9 * 4 ** min(width, 30)),
    }
    name = stated = simulator.options.method
    max_width = _MAX_NOISY_STATEVECTOR_QUBITS if is_noisy else _MAX_STATEVECTOR_QUBITS
    if stated != "automatic":
        _check_method(simulator, circuit)
    elif is_per_shot and not shots:
        name = "density_matrix"
    elif width > max_width or (3 * circuit.log_max_bond + 8 < width and _prefers_mps(width, shots)):
        name = MPS
    else:
        name = min(seconds, key=seconds.__getitem__)
        name = name if width <= limits.MAX_DENSITY_QUBITS else "statevector"
    options: dict[str, Any] = {"method": name} if stated == "automatic" else {}
    if name == MPS:
        bond = simulator.options.matrix_product_state_max_bond_dimension
        bond = bond or _estimate_bond(circuit, angles[-1], max_width)
        seconds[MPS] = repeats * gate_count * (1e-5 + 2e-9 * bond**3) * (10 if is_noisy else 1)
        seconds[MPS] += shots * width * (2e-6 + 5e-9 * bond**2)
        if not shots and stated == "automatic":
            # Aer's SVD leaves errors of 1e-10, but mps_lapack can end in a segmentation fault.
            options["matrix_product_state_truncation_threshold"] = 1e-28
    is_per_shot = is_per_shot and (name != "density_matrix" or circuit.is_dynamic)
    total = seconds.get(name, repeats * gate_count * 1e-6 * width) + 1e-4 + 1e-6 * shots
    return Method(options, total, is_per_shot)


def depends_on_gates(simulator: AerSimulator) -> bool:
    """Return whether the simulator's method could treat an equivalent circuit differently."""
    return simulator.options.method in CLIFFORD_METHODS or truncates_state(simulator)


def truncates_state(simulator: AerSimulator) -> bool:
    """Return whether its options approximate the state, so that the order of qubits matters."""
    options = simulator.options
    return options.method == MPS and bool(
        options.matrix_product_state_max_bond_dimension
        or options.matrix_product_state_truncation_threshold > _DEFAULT_TRUNCATION_THRESHOLD
    )


def get_tuning_options(method: Method) -> dict[str, Any]:
    """Return options that make a simulator of ours faster, and change no distribution."""
    name = method.options["method"]
    if not method.is_per_shot and name != MPS:
        fusion = {"fusion_threshold": 4, "fusion_max_qubit": 2} if name == "density_matrix" else {}
        return {"runtime_parameter_bind_enable": True, **fusion}
    return {}  # with shot_branching_enable, all shots of a branch share one readout error


def _prefers_mps(width: int, shots: int) -> bool:
    """Whether reading a matrix product state costs less than one pass over the amplitudes."""
    return bool(2**width > 16 * width * shots) if shots else width >= _MIN_EXACT_MPS_QUBITS


def _check_method(simulator: AerSimulator, circuit: AerCircuit) -> None:
    if (name := simulator.options.method) in CLIFFORD_METHODS:
        supported = AerSimulator(method=name).configuration().basis_gates
        if unsupported := sorted(circuit.names - {"measure", *supported}):
            raise ValueError(
                f"The circuit has the instruction {unsupported[0]!r}, which Aer's method {name!r} "
                "cannot run. It runs on backend='aer_shots', or with method='automatic'."
            )


def _estimate_bond(circuit: AerCircuit, angles: Array, max_width: int) -> int:
    """Estimate the largest bond, and reject a state that is too entangled to simulate."""
    bound = 2**circuit.log_max_bond
    if bound <= limits.MAX_BOND:
        return int(bound)
    # Many gates across a cut need not entangle much, as in a GHZ state.
    bound_circuit = circuit.body.assign_parameters(circuit.pad_angles(angles[None])[0])
    simulator = AerSimulator(method=MPS, matrix_product_state_max_bond_dimension=_MAX_PROBED_BOND)
    gates, bond = [step for step in bound_circuit.data if not step.clbits], 1
    for divisor in (8, 4, 2, 1):
        prefix = gates[: len(gates) // divisor]
        probe = QuantumCircuit.from_instructions(prefix, qubits=bound_circuit.qubits)
        probe.save_matrix_product_state(label="state")
        _, singular_values = simulator.run(probe, shots=1).result().data()["state"]
        if (bond := max(bond, *map(len, singular_values))) >= _MAX_PROBED_BOND:
            width = len(circuit.qubits)
            raise ValueError(
                f"The circuit entangles {width} qubits too deeply to simulate: its state has "
                f"2**{width} amplitudes, where the limit is 2**{max_width}, and as a matrix "
                f"product state it needs bonds of up to {bound:,}, where the limit is "
                f"{limits.MAX_BOND:,}. Use fewer layers or fewer qubits."
            )
    return bond

"""What a device's ``Target`` says about a circuit: support, error rates and duration."""

from collections.abc import Iterator, Sequence

import numpy as np
from qiskit import QiskitError, QuantumCircuit
from qiskit.circuit import CircuitInstruction, Clbit, Delay, Gate
from qiskit.transpiler import Target
from qiskit.utils import apply_prefix

from qiskit_learnobs.backends.tile_selection import DeviceErrorRates


def get_error_rates(target: Target) -> DeviceErrorRates:
    """Read the calibration. A qubit that lacks a basic instruction counts as broken."""
    qubit_errors = np.zeros(target.num_qubits)
    for name in {"measure", "rz", "sx"} & set(target.operation_names):
        if None not in target[name]:
            for qubit in range(target.num_qubits):
                is_supported = (qubit,) in target[name]
                qubit_errors[qubit] += _get_error(target, name, (qubit,)) if is_supported else 1.0
    couplings: dict[tuple[int, int], float] = {}
    for name in target.operation_names:
        operation = target.operation_from_name(name)
        if isinstance(operation, Gate) and operation.num_qubits == 2:
            for pair in filter(None, target[name]):
                couplings[pair] = max(_get_error(target, name, pair), couplings.get(pair, 0.0))
    return DeviceErrorRates(qubit_errors, couplings)


def iterate_instructions(
    circuit: QuantumCircuit, qubits: Sequence[int] | None = None
) -> Iterator[tuple[CircuitInstruction, tuple[int, ...]]]:
    """Yield each instruction with its qubit indices, including those inside control flow."""
    index_of = dict(zip(circuit.qubits, qubits or range(circuit.num_qubits), strict=True))
    for instruction in circuit.data:
        indices = tuple([index_of[qubit] for qubit in instruction.qubits])
        yield instruction, indices
        for block in instruction.operation.blocks if instruction.is_control_flow() else ():
            yield from iterate_instructions(block, indices)


def find_unsupported(circuit: QuantumCircuit, target: Target) -> tuple[str, list[int]] | None:
    """Return the name and qubits of the first instruction that ``target`` lacks, if any."""
    for instruction, qubits in iterate_instructions(circuit):
        name = instruction.name
        if name != "barrier" and not target.instruction_supported(name, qubits):
            return name, list(qubits)
    return None


def check_instructions(circuit: QuantumCircuit, target: Target) -> None:
    """Reject a circuit that the device would, since IBM's client sends it unchecked."""
    if unsupported := find_unsupported(circuit, target):
        raise ValueError(
            "The device has no {} gate on qubits {}. A transpiled circuit runs unchanged: pass the "
            "backend that it was transpiled for, a simulator without a device such as "
            "'aer_shots', or the circuit from before transpiling.".format(*unsupported)
        )


def get_delay_seconds(delay: Delay, dt: float | None) -> float:
    """Return the duration of ``delay``, given the device's sample time ``dt``."""
    if delay.unit != "dt":
        return float(apply_prefix(delay.duration, delay.unit))
    if dt is None:
        raise ValueError("The circuit's 'delay' is in units of dt, but the device defines no dt.")
    return float(delay.duration * dt)


def convert_delays(circuit: QuantumCircuit, target: Target) -> QuantumCircuit:
    """Return ``circuit`` with its delays in the device's ``dt``, or else in seconds."""
    if "delay" not in circuit.count_ops():
        return circuit
    converted = circuit.copy()
    for index, instruction in enumerate(circuit.data):
        if instruction.name == "delay" and instruction.operation.unit != "dt":
            seconds = get_delay_seconds(instruction.operation, None)
            delay = Delay(round(seconds / target.dt)) if target.dt else Delay(seconds, "s")
            converted.data[index] = instruction.replace(operation=delay)
    return converted


def estimate_duration(circuit: QuantumCircuit, qubits: Sequence[int], target: Target) -> float:
    """Estimate the seconds of ``circuit`` and of measuring ``qubits``; 0 without durations."""
    measured = _inline_control_flow(circuit)
    clbits = [Clbit() for _ in qubits]
    measured.add_bits(clbits)
    measured.measure(qubits, clbits)
    try:
        return float(convert_delays(measured, target).estimate_duration(target))
    except QiskitError:
        return 0.0


def _inline_control_flow(circuit: QuantumCircuit) -> QuantumCircuit:
    """Copy ``circuit`` with every branch taken, which bounds its duration."""
    if not circuit.has_control_flow_op():
        return circuit.copy()
    inlined = circuit.copy_empty_like()
    for step in circuit.data:
        if not step.is_control_flow():
            inlined.append(step)
            continue
        iterations = len(step.params[0]) if step.name == "for_loop" else 1
        for block in [_inline_control_flow(block) for block in step.operation.blocks] * iterations:
            inlined.compose(block, step.qubits, step.clbits, inplace=True)
    return inlined


def _get_error(target: Target, name: str, qubits: tuple[int, ...]) -> float:
    properties = target[name][qubits]
    return (properties and properties.error) or 0.0

"""The stand-in's chips: the client's own snapshots of real ones, run on Aer without gate noise."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from importlib.resources import files
from itertools import compress

import numpy as np
from ibm_quantum_schemas.executor.version_2_0 import models
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, ParameterExpression, ParameterVector
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime.fake_provider.executor.broadcast_sample import broadcast_sample
from qiskit_ibm_runtime.quantum_program.params_converters import QUANTUM_PROGRAM_PARAMS_CONVERTERS
from scipy.cluster.hierarchy import DisjointSet

MAX_DENSE_QUBITS = 12
WIDE_METHOD = "matrix_product_state"


@dataclass(frozen=True)
class Chip:
    configuration: dict
    properties: dict

    @cached_property
    def instructions(self):
        gates = self.configuration["gates"]
        return {(gate["name"], tuple(on)) for gate in gates for on in gate.get("coupling_map", ())}

    def foreign_instruction(self, circuit):
        """The first instruction that the chip does not have, if any."""
        if circuit.num_qubits > self.configuration["n_qubits"]:
            return f"{circuit.num_qubits} qubits"
        for operation, qubits in iterate_operations(circuit):
            name = operation.name
            if name in ("barrier", "measure", "delay") or (name, qubits) in self.instructions:
                continue
            # The configuration lists gates by qubit, and other instructions by name only.
            if isinstance(operation, Gate) or name not in self.supported_names:
                return str((name, qubits))
        return None

    @property
    def supported_names(self):
        return self.configuration.get("supported_instructions", ())


def iterate_operations(circuit, qubit_indices=None):
    """Yield each operation with its qubit indices, including those in control-flow blocks."""
    indices = dict(zip(circuit.qubits, qubit_indices or range(circuit.num_qubits), strict=True))
    for instruction in circuit.data:
        qubits = tuple(indices[qubit] for qubit in instruction.qubits)
        yield instruction.operation, qubits
        if instruction.is_control_flow():
            for block in instruction.operation.blocks:
                yield from iterate_operations(block, qubits)


@cache
def chip(name):
    """``ibm_fez`` is the snapshot behind ``FakeFez``, and so on."""
    city = name.removeprefix("ibm_")
    folder = files("qiskit_ibm_runtime.fake_provider") / "backends" / city
    documents = (json.loads((folder / f"{k}_{city}.json").read_text()) for k in ("conf", "props"))
    return Chip(*(document | {"backend_name": name} for document in documents))


def decode(params):
    """The quantum program and the options in the ``params`` of a submitted job."""
    converter = QUANTUM_PROGRAM_PARAMS_CONVERTERS[params["schema_version"]]
    return converter.decoder(converter.model.model_validate(params))


def fingerprint(program):
    """Equal for two submissions of the same angles, settings and shots."""
    digest = sha256(str(program.shots).encode())
    for item in program.items:
        if hasattr(item, "samplex"):
            arguments = [value for _, value in sorted(item.samplex_arguments.items())]
        else:
            arguments = [item.circuit_arguments]
            digest.update(repr([(s.name, s.qubits) for s in item.circuit.data]).encode())
        for value in arguments:
            digest.update(np.ascontiguousarray(value).tobytes())
    return digest.hexdigest()


def driven_qubits(program):
    """Those that any gate or measurement acts on."""
    steps = ((item.circuit, step) for item in program.items for step in item.circuit.data)
    return {
        circuit.find_bit(qubit).index
        for circuit, step in steps
        for qubit in step.qubits
        if step.name not in ("barrier", "delay")
    }


def run(params, seed, readout_error, error_per_gate):
    """Execute a job's ``params``, and return the body of its result."""
    program, _ = decode(params)
    rng = np.random.default_rng(seed)
    data = []
    for item in program.items:
        if hasattr(item, "samplex"):
            item.samplex.finalize()
            outputs = broadcast_sample(item.samplex, item.samplex_arguments, item.shape, rng)
        else:
            outputs = {"parameter_values": item.circuit_arguments}
        values = outputs.pop("parameter_values").reshape(item.size(), -1).astype(float)
        bits = _measure(item.circuit, values, program.shots, rng)
        if np.any(readout_error) or error_per_gate:
            flips = _flips(item.circuit, readout_error, error_per_gate)
            bits ^= rng.random(bits.shape, dtype=np.float32) < flips
        for register in item.circuit.cregs:
            columns = [item.circuit.find_bit(clbit).index for clbit in register]
            outputs[register.name] = bits[..., columns].reshape(*item.shape, program.shots, -1)
        tensors = {k: models.CompressedTensorModel.from_numpy(v) for k, v in outputs.items()}
        data.append(models.QuantumProgramResultItemModel(results=tensors, metadata={}))
    return models.QuantumProgramResultModel(
        data=data,
        metadata={"chunk_timing": []},
        passthrough_data=params["quantum_program"]["passthrough_data"],
        semantic_role=params["quantum_program"]["semantic_role"],
    ).model_dump_json()


def _flips(circuit, readout_error, error_per_gate):
    """The probability that each classical bit is misreported. Conditions read the true bit."""
    contrast = 1 - 2 * np.broadcast_to(readout_error, circuit.num_qubits).astype(float)
    for step in circuit.data:
        if step.name in ("cx", "cz", "ecr"):
            contrast[[circuit.find_bit(q).index for q in step.qubits]] *= 1 - 2 * error_per_gate
    by_qubit = (1 - contrast) / 2
    flips = np.zeros(circuit.num_clbits)
    for step in circuit.get_instructions("measure"):
        flips[circuit.find_bit(step.clbits[0]).index] = by_qubit[
            circuit.find_bit(step.qubits[0]).index
        ]
    return flips


def _measure(circuit, values, shots, rng):
    """Bits shaped (bindings, shots, clbits). Qubits that no gate joins are simulated apart."""
    bits = np.zeros((len(values), shots, circuit.num_clbits), bool)
    by_parameter = dict(zip(circuit.parameters, values.T, strict=True))
    known = {}  # tiles repeat one another
    for instructions in _split_components(circuit):
        if _is_dynamic(instructions):
            bits |= _sample_dynamic(circuit, instructions, values, shots, rng)
            continue
        width, gates, columns, clbits = _describe_component(circuit, instructions)
        angles = _angles(columns, by_parameter, len(values))
        read, written = list(clbits), list(clbits.values())
        if not clbits:
            continue
        if width > MAX_DENSE_QUBITS:
            bits[:, :, written] = _sample_wide(width, gates, angles, shots, rng)[..., read]
            continue
        key = gates, angles.tobytes()
        if key not in known:
            known[key] = _probabilities(width, gates, angles).cumsum(axis=1)
        draws = rng.random((len(values), shots))
        outcomes = np.array(
            [c[:-1].searchsorted(d) for c, d in zip(known[key], draws, strict=True)]
        )
        bits[:, :, written] = outcomes[..., None] >> np.array(read) & 1
    return bits


def _angles(expressions, by_parameter, rows):
    """Their values, shaped (rows, expressions). Most are one parameter, scaled and shifted."""
    angles = np.empty((rows, len(expressions)))
    for angle, expression in zip(angles.T, expressions, strict=True):
        slopes = {p: expression.gradient(p) for p in expression.parameters}
        if all(isinstance(slope, float | int) for slope in slopes.values()):
            angle[:] = expression.bind_all(dict.fromkeys(slopes, 0.0))
            angle += sum(slope * by_parameter[p] for p, slope in slopes.items())
        else:
            for row in range(rows):
                angle[row] = expression.bind_all({p: by_parameter[p][row] for p in slopes})
    return angles


def _split_components(circuit):
    """Return the instructions of each set of qubits that gates or classical bits connect."""
    acting = [i for i in circuit.data if i.name not in ("barrier", "delay")]
    if circuit.num_vars or any(i.name == "store" for i in acting):
        return [acting]
    joined = DisjointSet([*circuit.qubits, *circuit.clbits])
    for instruction in acting:
        for bit in (*instruction.qubits[1:], *instruction.clbits):
            joined.merge(instruction.qubits[0], bit)
    groups = {}
    for instruction in acting:
        groups.setdefault(joined[instruction.qubits[0]], []).append(instruction)
    return list(groups.values())


def _is_dynamic(instructions):
    """Return whether ``instructions`` are more than gates followed by final measurements."""
    measured = set()
    for instruction in instructions:
        bits = {*instruction.qubits, *instruction.clbits}
        if measured & bits:
            return True
        if instruction.name == "measure":
            measured |= bits
        elif not instruction.is_standard_gate():
            return True
    return False


def _sample_dynamic(circuit, instructions, values, shots, rng):
    """Simulate one component shot by shot. Classical bits of other components stay False."""
    qubits = list(dict.fromkeys(qubit for each in instructions for qubit in each.qubits))
    component = QuantumCircuit(qubits, circuit.clbits, *circuit.cregs)
    for variable in circuit.iter_vars():
        component.add_uninitialized_var(variable)
    for instruction in instructions:
        component.append(instruction)
    bits = np.zeros((len(values), shots, circuit.num_clbits), bool)
    if not any(operation.name == "measure" for operation, _ in iterate_operations(component)):
        return bits
    simulator = _simulator("automatic" if len(qubits) <= MAX_DENSE_QUBITS else WIDE_METHOD)
    for row_bits, row in zip(bits, values, strict=True):
        binding = dict(zip(circuit.parameters, row, strict=True))
        bound = component.assign_parameters(binding, strict=False)
        seed = int(rng.integers(2**31))
        result = simulator.run(bound, shots=shots, memory=True, seed_simulator=seed).result()
        outcomes = [int(outcome, 16) for outcome in result.data(0)["memory"]]
        row_bits[:] = [
            [outcome >> i & 1 for i in range(circuit.num_clbits)] for outcome in outcomes
        ]
    return bits


def _describe_component(circuit, instructions):
    """Return a unitary component's width, gates, angle expressions and clbit index by qubit."""
    local, gates, columns, clbits = {}, [], [], {}
    for instruction in instructions:
        qubits = tuple(local.setdefault(qubit, len(local)) for qubit in instruction.qubits)
        if instruction.name == "measure":
            clbits[qubits[0]] = circuit.find_bit(instruction.clbits[0]).index
            continue
        free = [isinstance(p, ParameterExpression) for p in instruction.params]
        columns += compress(instruction.params, free)
        fixed = tuple(None if f else p for p, f in zip(instruction.params, free, strict=True))
        gates.append((instruction.name, qubits, fixed))
    return len(local), tuple(gates), columns, clbits


def _build(width, gates, angles):
    vector = ParameterVector("angle", angles.shape[1])
    free = iter(vector)
    circuit = QuantumCircuit(width)
    for name, qubits, fixed in gates:
        getattr(circuit, name)(*(next(free) if p is None else p for p in fixed), *qubits)
    return circuit, [dict(zip(vector, angles.T.tolist(), strict=True))]


def _probabilities(width, gates, angles):
    distinct, where = np.unique(angles, axis=0, return_inverse=True)
    circuit, binds = _build(width, gates, distinct)
    circuit.save_probabilities()
    result = _simulator("statevector").run(circuit, parameter_binds=binds, shots=1).result()
    return np.array([experiment.data.probabilities for experiment in result.results])[where]


def _sample_wide(width, gates, angles, shots, rng):
    circuit, binds = _build(width, gates, angles)
    circuit.measure_all()
    options = {"shots": shots, "memory": True, "seed_simulator": int(rng.integers(2**31))}
    result = _simulator(WIDE_METHOD).run(circuit, parameter_binds=binds, **options)
    memory = [result.result().get_memory(row) for row in range(len(angles))]
    return np.array([[[bit == "1" for bit in shot[::-1]] for shot in row] for row in memory])


@cache
def _simulator(method):
    quick = method == "statevector"
    return AerSimulator(method=method, max_parallel_threads=1, runtime_parameter_bind_enable=quick)

"""`SamplerEstimator` on Qiskit's own Sampler."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.primitives import BaseSamplerV2, BitArray, StatevectorEstimator, StatevectorSampler
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends import SamplerEstimator, TiledSampler, tiles_of
from qiskit_learnobs.backends.primitives import shots_to_precision
from qiskit_learnobs.backends.sampler_estimator import pack_samples
from qiskit_learnobs.measurement.packed_bits import unpack_bits
from tests.reference import random_circuit

LINE = GenericBackendV2(9, coupling_map=CouplingMap.from_line(9), noise_info=False)


class RecordingSampler(BaseSamplerV2):
    def __init__(self):
        self.inner, self.calls = StatevectorSampler(seed=np.random.default_rng(0)), []

    def run(self, pubs, *, shots=None):
        self.calls.append((pubs, shots))
        return self.inner.run(pubs, shots=shots)


def test_values_match_statevector_estimator_and_take_one_sampler_job():
    observables = [[SparsePauliOp(["XYZ", "III", "ZIY"], [1, 2, -0.5])], ["IXI"], ["XII"]]
    pubs = [(random_circuit(1, 3, 3), observables, np.random.default_rng(0).normal(size=(2, 5)))]
    pubs.append((QuantumCircuit(11), "Z" * 11, None, shots_to_precision(7)))
    sampler = RecordingSampler()
    results = SamplerEstimator(sampler).run(pubs, precision=shots_to_precision(3000)).result()
    expected = StatevectorEstimator().run(pubs[:1]).result()[0].data.evs
    assert np.all(abs(results[0].data.evs - expected) <= 4 * results[0].data.stds)
    assert results[1].data.evs == 1
    ((sent, shots),) = sampler.calls
    assert [pub.shots or shots for pub in sent] == [3000] * (len(sent) - 1) + [7]
    with pytest.raises(ValueError, match="no exact values"):
        SamplerEstimator(sampler).run(pubs[:1], precision=0)


def test_standard_error_of_a_pauli_is_binomial():
    circuit = QuantumCircuit(1)
    circuit.ry(1.0, 0)
    (result,) = SamplerEstimator(RecordingSampler()).run([(circuit, ["X", "Z"])]).result()
    assert result.metadata["shots"] == 1024
    assert result.data.stds == pytest.approx(np.sqrt((1 - result.data.evs**2) / 1024))


def test_circuit_that_is_modified_between_runs_is_not_read_from_the_cache():
    estimator, circuit = SamplerEstimator(RecordingSampler()), QuantumCircuit(1)
    assert estimator.run([(circuit, "Z")]).result()[0].data.evs == 1
    circuit.x(0)
    assert estimator.run([(circuit, "Z")]).result()[0].data.evs == -1


@pytest.mark.parametrize(("tiling", "executions"), [(True, 5), (False, 10)])
def test_sampler_receives_device_gates_and_measures_only_the_qubits_in_use(tiling, executions):
    sampler, logical = RecordingSampler(), layered_circuit(3, 1, 1)
    if tiling:
        estimator = SamplerEstimator(TiledSampler(sampler, LINE.target))
    else:
        estimator = SamplerEstimator(sampler, LINE.target)
    qnn = QNN(logical, Observables.from_paulis(["YIY"]), backend=estimator, shots=10)
    qnn.forward([[0.1], [0.2]], np.ones(3), [1.0])
    (((pub,), shots),) = sampler.calls
    circuit, qubit_of = pub.circuit, {}
    for step in circuit.data:
        qubits = tuple(circuit.find_bit(qubit).index for qubit in step.qubits)
        assert LINE.target.instruction_supported(step.name, qubits)
        if step.name == "measure":
            qubit_of[circuit.find_bit(step.clbits[0]).index] = qubits[0]
    tiles = tiles_of(logical, LINE, tiling=tiling)
    assert qubit_of == dict(enumerate(sorted(tile[qubit] for tile in tiles for qubit in (0, 2))))
    assert (shots, qnn.usage.shots, len(circuit.cregs)) == (executions, 2 * executions, 1)


def test_second_target_is_rejected():
    with pytest.raises(ValueError, match="target must be None"):
        SamplerEstimator(TiledSampler(RecordingSampler()), LINE.target)


@pytest.mark.parametrize("qubits", [[2], [0, 2], [0, 1, 3, 4, 5, 6, 8, 9, 10]])
def test_packed_words_hold_the_samples_of_each_measured_qubit(qubits):
    samples = np.random.default_rng(0).random((2, 150, len(qubits))) < 0.5
    expected = np.zeros((2, 11, 150), dtype=bool)
    expected[:, qubits] = samples.swapaxes(1, 2)
    words = pack_samples(BitArray.from_bool_array(samples, "little"), qubits, 11)
    assert np.array_equal(unpack_bits(words, 150), expected)

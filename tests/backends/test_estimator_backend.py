"""The pubs that an `EstimatorBackend` sends, and how it reads their results."""

from math import ceil

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.primitives import BaseEstimatorV2, StatevectorEstimator, StatevectorSampler
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.transpiler import CouplingMap

from qiskit_learnobs import layered_circuit
from qiskit_learnobs.backends import Profile, SamplerEstimator, TiledSampler
from qiskit_learnobs.backends.aer import AerEstimator
from qiskit_learnobs.backends.base import JobRequest, PauliPub
from qiskit_learnobs.backends.estimator_backend import SAFE_GATES
from qiskit_learnobs.backends.primitives import shots_to_precision
from qiskit_learnobs.backends.resolution import resolve_backend
from qiskit_learnobs.circuits import lower_circuit
from qiskit_learnobs.observables import Paulis

CHAIN = lower_circuit(layered_circuit(4, 2, 2))[0]
LINE = GenericBackendV2(9, coupling_map=CouplingMap.from_line(9), noise_info=False)


class ScalingEstimator(BaseEstimatorV2):
    """A wrapper that records its pubs and multiplies the values by `factor`."""

    def __init__(self, inner, factor=1):
        self.inner, self.factor, self.pubs = inner, factor, []

    def run(self, pubs, *, precision=None):
        self.pubs += pubs
        job = self.inner.run(pubs, precision=precision)
        for result in job.result():
            result.data.evs[...] *= self.factor
        return job


def build_program(width):
    circuit = QuantumCircuit(width)
    for qubit, angle in enumerate(ParameterVector("a", width)):
        circuit.ry(angle, qubit)
    for qubit in range(width - 1):
        circuit.cx(qubit, qubit + 1)
    return lower_circuit(circuit)[0]


def test_qiskit_rounds_the_precision_back_to_the_shots():
    shots = [*range(1, 5000), 10**9 - 1, 10**9]
    assert [ceil(1 / shots_to_precision(n) ** 2) for n in shots] == shots


def test_stock_estimator_receives_one_broadcast_pub_of_unit_paulis_in_safe_gates():
    estimator = ScalingEstimator(StatevectorEstimator())
    backend = resolve_backend(estimator)
    pub = PauliPub(Paulis.from_labels(["IIZX", "YIII"]), np.ones((5, CHAIN.num_slots)))
    request = JobRequest([(backend.compile_program(CHAIN), pub)], 100)
    for _ in range(2):
        backend.run(request)
    first, second = estimator.pubs
    first.validate()
    assert set(first.circuit.count_ops()) <= set(SAFE_GATES)
    assert first.observables.tolist() == [[{"IIZX": 1}], [{"YIII": 1}]]
    assert (first.shape, first.precision) == ((2, 5), shots_to_precision(100))
    assert second.observables is first.observables


def test_nan_angles_are_rejected_before_the_estimator_runs():
    estimator = ScalingEstimator(StatevectorEstimator())
    backend = resolve_backend(estimator)
    pub = PauliPub(Paulis.from_labels(["IIIZ"]), np.full((1, CHAIN.num_slots), np.nan))
    with pytest.raises(ValueError, match="finite"):
        backend.run(JobRequest([(backend.compile_program(CHAIN), pub)], None))
    assert estimator.pubs == []


@pytest.mark.parametrize("keep_bits", [False, True])
@pytest.mark.parametrize("source", ["sampler", "aer", "wrapper"])
def test_one_job_holds_programs_with_different_tile_counts(source, keep_bits):
    estimator = {
        "sampler": SamplerEstimator(TiledSampler(StatevectorSampler(), LINE.target)),
        "aer": AerEstimator(LINE),
        "wrapper": ScalingEstimator(AerEstimator(LINE)),
    }[source]
    backend = resolve_backend(estimator)
    narrow, wide = (backend.compile_program(build_program(width)) for width in (2, 4))
    assert (narrow.tile_count, wide.tile_count) == (3, 2)
    pubs = [
        (narrow, PauliPub(Paulis.from_labels(["XX"]), np.array([[0.7, 0], [-1, 0]]))),
        (wide, PauliPub(Paulis.from_labels(["ZIIZ", "ZIII"]), np.array([[1, 0, np.pi, 0]]))),
    ]
    results = backend.run(JobRequest(pubs, 2000, keep_bits=keep_bits))
    assert [result.shots for result in results] == [2000, 2000]
    expected = [[np.sin(0.7)], [np.sin(-1)]], [[-1, -np.cos(1)]]
    for (_, pub), result, values in zip(pubs, results, expected, strict=True):
        assert (result.bits is not None, result.values is None) == (keep_bits, keep_bits)
        if keep_bits:
            assert not result.bits[:, pub.basis == 0].any()
        assert result.get_values(pub) == pytest.approx(np.array(values), abs=4 / np.sqrt(2000))


def test_bits_are_dropped_if_a_wrapper_changes_the_values():
    backend = resolve_backend(ScalingEstimator(AerEstimator(LINE), 0.5))
    pub = PauliPub(Paulis.from_labels(["ZI"]), np.zeros((1, 2)))
    program = backend.compile_program(build_program(2))
    (result,) = backend.run(JobRequest([(program, pub)], 10, keep_bits=True))
    assert result.bits is None
    assert result.values.item() == 0.5


def test_usage_counts_executions_over_all_tiles():
    program = resolve_backend(LINE).compile_program(build_program(2))
    assert program.tile_count == 3
    assert [program.estimate_usage(5, shots).shots for shots in (1, 3, 4, 1024)] == [5, 5, 10, 1710]


def test_usage_estimate_includes_the_circuit_duration():
    circuit = QuantumCircuit(2)
    for _ in range(500):
        circuit.cz(0, 1)
        circuit.sx([0, 1])
    profile = Profile("custom", "aer", device="fake_kingston", tiling=False, optimization_level=0)
    backend = resolve_backend(profile)
    program, target = backend.compile_program(lower_circuit(circuit)[0]), backend.target
    (pair,) = program.tiles
    seconds = program.placement.circuit.count_ops()["sx"] / 2 * target["sx"][pair[:1]].duration
    seconds += 500 * target["cz"][pair].duration + target["measure"][pair[:1]].duration
    assert program.rates.duration == pytest.approx(seconds)
    assert program.estimate_usage(1, 10**6).qpu_seconds == ceil(2.7 + 10**6 * (259e-6 + seconds))

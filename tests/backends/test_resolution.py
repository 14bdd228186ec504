"""What each kind of ``backend`` argument resolves to."""

import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from qiskit.primitives import BackendEstimatorV2, BaseEstimatorV2, StatevectorEstimator
from qiskit.providers.basic_provider import BasicSimulator
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, amplitude_damping_error
from qiskit_aer.primitives import EstimatorV2
from qiskit_ibm_runtime import Batch, IBMBackend, Session
from qiskit_ibm_runtime.executor_estimator import Estimator

from qiskit_learnobs import QNN, Observables, layered_circuit
from qiskit_learnobs.backends import Profile, describe, introspection
from qiskit_learnobs.backends.aer import fake_backend
from qiskit_learnobs.backends.resolution import create_executor, resolve_backend
from qiskit_learnobs.circuits import lower_circuit


class Wrapper(BaseEstimatorV2):
    def __init__(self, inner):
        self._inner = inner

    def run(self, pubs, *, precision=None):
        return self._inner.run(pubs, precision=precision)


def build_damped_simulator(rate):
    model = NoiseModel()
    model.add_all_qubit_quantum_error(amplitude_damping_error(rate), "sx")
    return AerSimulator(noise_model=model)


def test_default_backend_imports_neither_aer_nor_the_ibm_client():
    code = (
        "import sys; from qiskit_learnobs.backends.resolution import create_executor; "
        "create_executor('statevector'); "
        "print({'qiskit_aer', 'qiskit_ibm_runtime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("create_spec", "shots"),
    [
        (lambda: "aer_statevector", None),
        (lambda: "aer_shots", 1024),
        (lambda: Profile("custom", "statevector", shots=7), 7),
        (lambda: "statevector_noisy", 1024),
        (lambda: Profile("custom", "statevector", gate_error=0.1), None),
        (lambda: AerSimulator(shots=300), 300),
        (BasicSimulator, 1024),
        (StatevectorEstimator, None),
        (lambda: Wrapper(StatevectorEstimator(default_precision=0.125)), 64),
        (lambda: BackendEstimatorV2(backend=AerSimulator()), 4096),
        (lambda: Estimator(AerSimulator(), {"default_shots": 100}), 100),
    ],
)
def test_default_shots_are_those_of_the_backend(create_spec, shots):
    description = describe(create_spec())
    assert (description.shots, description.billed) == (shots, False)


def test_description_exposes_the_backend_of_a_users_object():
    fake = fake_backend("fake_manila")
    for spec in fake, Session(fake), Wrapper(BackendEstimatorV2(backend=fake)):
        assert describe(spec).backend.name == "fake_manila"
    assert describe("aer_shots") == ("aer_shots", 1024, False, None)


def test_executor_reuses_a_placement_only_on_the_same_device():
    program = lower_circuit(layered_circuit(2, 1, 1))[0]
    lima, manila = (Profile("p", "statevector", device=d) for d in ("fake_lima", "fake_manila"))
    placement = {"device": describe(manila).name, "billed": False, "tiles": [[1, 0], [4, 3]]}

    def get_tiles(spec, **options):
        return create_executor(spec, **options).compile_program(program).compiled.tiles

    assert get_tiles(manila, placement=placement) == ((1, 0), (4, 3)) != get_tiles(manila)
    assert get_tiles(manila, placement=placement, tiling=False) == ((1, 0),)
    assert get_tiles(lima, placement=placement) == get_tiles(lima)


def test_ibm_hardware_is_detected_through_wrappers():
    hardware = Mock(spec=IBMBackend)
    wrapped = BackendEstimatorV2(backend=AerSimulator())
    wrapped._backend = hardware
    assert all(map(introspection.reaches_ibm, [hardware, wrapped, Wrapper(Wrapper(wrapped))]))
    fake = fake_backend("fake_manila")
    local = [fake, Session(fake), Batch(fake), Estimator(fake), Wrapper(EstimatorV2())]
    assert not any(map(introspection.reaches_ibm, local))


def test_names_distinguish_devices_and_noise_models():
    manila, lima = fake_backend("fake_manila"), fake_backend("fake_lima")
    specs = [
        *(
            "aer_statevector",
            "aer_noisy",
            manila,
            lima,
            AerSimulator(),
            build_damped_simulator(0.1),
            build_damped_simulator(0.2),
        ),
        *(Profile("aer_noisy", "aer", device="fake_lima", noise_scale=s) for s in (1, 2)),
        "statevector_noisy",
        *(Profile("custom", "statevector", gate_error=error) for error in (0.1, 0.2)),
        *(BackendEstimatorV2(backend=backend) for backend in (manila, lima)),
    ]
    assert len({resolve_backend(spec).name for spec in specs}) == len(specs)
    assert (
        resolve_backend(build_damped_simulator(0.1)).name
        == resolve_backend(build_damped_simulator(0.1)).name
    )


def test_noise_is_detected():
    manila = fake_backend("fake_manila")
    noisy = [
        "aer_noisy",
        manila,
        build_damped_simulator(0.1),
        Wrapper(BackendEstimatorV2(backend=manila)),
    ]
    noisy += ["statevector_noisy", AerSimulator.from_backend(manila)]
    noisy += [Profile("custom", kind, readout_error=0.1) for kind in ("aer", "statevector")]
    ideal = ["aer_shots", AerSimulator(), StatevectorEstimator(), fake_backend("fake_lima", 0)]
    assert [resolve_backend(spec).noisy for spec in noisy + ideal] == [True] * 8 + [False] * 4


def test_stock_estimator_gets_one_physical_copy_and_its_seed_is_restored():
    fake = fake_backend("fake_guadalupe")
    estimator = BackendEstimatorV2(backend=fake, options={"seed_simulator": 7})
    backend = resolve_backend(Wrapper(estimator))
    compiled = backend.compile_program(lower_circuit(layered_circuit(2, 1, 1))[0])
    assert backend.target is fake.target
    assert (compiled.tile_count, compiled.is_logical) == (1, False)
    with introspection.override_seeds(backend.estimator, 0):
        assert estimator.options.seed_simulator != 7
    assert estimator.options.seed_simulator == 7


def test_usage_estimate_includes_the_repetition_delay():
    circuit, observables = layered_circuit(2, 1, 1), Observables.fixed_z(2, 1)
    cost = QNN(
        circuit, observables, backend=fake_backend("fake_berlin"), tiling=False
    ).estimate_cost(10)
    assert cost.qpu_seconds == 44  # 2.7 + 10 * 1024 * 4.015e-3, rounded up


@pytest.mark.parametrize(
    ("create_spec", "message"),
    [
        (lambda: "aer_shot", "Unknown backend 'aer_shot'. Did you mean 'aer_shots'"),
        (lambda: None, "backend must be a profile's name, .* got NoneType"),
        (lambda: AerSimulator, "got the class AerSimulator itself"),
        (lambda: Estimator(fake_backend("fake_torino")), "Pass the fake device itself"),
        (lambda: fake_backend("fake_manila"), "needs 6 qubits, but the device has 5"),
    ],
)
def test_invalid_backend_is_rejected(create_spec, message):
    with pytest.raises(ValueError, match=message):
        QNN(layered_circuit(6, 1, 1), Observables.fixed_z(6, 6), backend=create_spec())


def test_nan_from_an_estimator_raises():
    class NanEstimator(Wrapper):
        def run(self, pubs, *, precision=None):
            job = super().run(pubs)
            job.result()[0].data.evs[...] = np.nan
            return job

    qnn = QNN(
        layered_circuit(1, 1, 1), Observables.fixed_z(1, 1), backend=NanEstimator(EstimatorV2())
    )
    with pytest.raises(RuntimeError, match="returned NaN"):
        qnn.forward([[0.0]], [0.0])

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import Pauli
from torch import nn
from torch.func import functional_call

from qiskit_learnobs import QNN, BudgetError, Observables, layered_circuit
from qiskit_learnobs.torch import QNNLayer, parameter_groups
from tests import reference


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def paper_layer(family=None, dtype=torch.float64, **options):
    qnn = QNN(layered_circuit(4, 2, 2), family or Observables.local(4, 2), **options)
    return QNNLayer(qnn, dtype=dtype)


def rows(*shape):
    return torch.randn(*shape, 2, dtype=torch.float64)


def spent(layer, work):
    before = layer.qnn.usage
    work()
    return layer.qnn.usage - before


@pytest.mark.parametrize("family", reference.families(3), ids=repr)
@pytest.mark.parametrize("gradient", ["adjoint", "parameter-shift"])
def test_values_match_qiskit_and_gradients_pass_gradcheck(family, gradient):
    qnn = QNN(reference.random_circuit(1, 3, 8), family, gradient=gradient)
    layer, x = QNNLayer(qnn, dtype=torch.float64), rows(3).requires_grad_()
    arrays = [tensor.detach().numpy() for tensor in (x, layer.weights, layer.observable)]
    np.testing.assert_allclose(layer(x).detach(), reference.outputs(qnn, *arrays), atol=1e-10)

    def call(x, weights, observable):
        return functional_call(layer, {"weights": weights, "observable": observable}, x)

    assert torch.autograd.gradcheck(call, (x, layer.weights, layer.observable), fast_mode=True)


@pytest.mark.parametrize("backend", ["aer_statevector", StatevectorEstimator()])
def test_other_backends_give_the_same_gradients(backend):
    here, there, x = paper_layer(), paper_layer(backend=backend), rows(2).requires_grad_()
    there.load_state_dict(here.state_dict())
    expected, got = (
        torch.autograd.grad(layer(x).square().sum(), [x, *layer.parameters()])
        for layer in (here, there)
    )
    torch.testing.assert_close(got, expected, atol=1e-9, rtol=0)


def test_twenty_equal_rows_give_twenty_times_the_gradient():
    layer, x = paper_layer(), rows(1)
    one, twenty = (
        torch.autograd.grad(layer(batch).sum(), list(layer.parameters()))
        for batch in (x, x.expand(20, 2))
    )
    torch.testing.assert_close(twenty, tuple(20 * g for g in one))


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 2), (0,), (2, 0)])
def test_any_leading_axes(leading):
    layer, x = paper_layer(), rows(*leading).requires_grad_()
    outputs = layer(x)
    assert outputs.shape == (*leading, 2)
    for index in np.ndindex(leading):
        torch.testing.assert_close(outputs[index], layer(x[index][None])[0])
    outputs.sum().backward()
    assert x.grad.shape == x.shape


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        (None, torch.float32, torch.float32),
        (None, torch.float64, torch.float64),
        (torch.float64, torch.float32, torch.float64),
        (None, torch.int64, torch.float32),
    ],
)
def test_dtypes(own, given, expected):
    layer, x = paper_layer(dtype=own), torch.tensor([[1, 2]], dtype=given)
    outputs = layer(x)
    outputs.sum().backward()
    assert outputs.dtype == expected
    assert layer.weights.grad.dtype == layer.observable.grad.dtype == (own or torch.float32)
    exact = copy.deepcopy(layer).double()(x.double())
    torch.testing.assert_close(outputs, exact.to(expected))


@pytest.mark.parametrize(("x_axes", "b_axes"), [((3,), (3,)), ((2, 2), (2, 2)), ((2, 1), (3,))])
def test_an_observable_per_row(x_axes, b_axes):
    layer, x = paper_layer(), rows(*x_axes).requires_grad_()
    b = torch.randn(*b_axes, 2, 4, dtype=torch.float64, requires_grad=True)
    outputs = layer(x, b)
    leading = outputs.shape[:-1]
    for index in np.ndindex(leading):
        row, own = x.expand(*leading, 2)[index], b.expand(*leading, 2, 4)[index]
        arrays = [tensor.detach().numpy() for tensor in (row[None], layer.weights, own)]
        expected = reference.outputs(layer.qnn, *arrays)[0]
        np.testing.assert_allclose(outputs[index].detach(), expected, atol=1e-10)
    assert torch.autograd.gradcheck(layer, (x, b), fast_mode=True)


def test_an_observable_per_row_costs_no_further_circuit():
    layer, x = paper_layer(shots=16), rows(5)
    b = torch.randn(5, 2, 4, dtype=torch.float64, requires_grad=True)
    plain = spent(layer, lambda: layer(x).sum().backward())
    assert spent(layer, lambda: layer(x, b).sum().backward()).circuits == plain.circuits


def test_nothing_is_shifted_unless_its_gradient_is_needed():
    layer, x = paper_layer(Observables.diagonal(4, 2, 2), shots=16), rows(5)

    def circuits(work):
        return spent(layer, work).circuits

    with torch.no_grad():
        assert circuits(lambda: layer(x)) == 5
    assert circuits(lambda: layer(x)) == 5
    assert circuits(lambda: torch.autograd.grad(layer(x).sum(), layer.observable)) == 5
    weights_only = circuits(lambda: layer(x).sum().backward())
    both = circuits(lambda: layer(x.clone().requires_grad_()).sum().backward())
    assert 5 < weights_only < both <= 5 * (1 + 2 * 8 + 2 * 4)
    assert circuits(lambda: layer(x)[:2].sum().backward()) == 5 + 2 * (weights_only - 5) / 5
    layer.weights.requires_grad_(False)
    assert circuits(lambda: layer(x).sum().backward()) == 5
    assert 5 < circuits(lambda: layer(x.clone().requires_grad_()).sum().backward()) < both


def test_two_passes_before_one_backward_measure_nothing_twice():
    layer, first, second = paper_layer(shots=16), rows(3), rows(3)
    one = spent(layer, lambda: layer(first).sum().backward())
    two = spent(layer, lambda: (layer(first) * layer(second)).sum().backward())
    assert (two.jobs, two.circuits) == (2 * one.jobs, 2 * one.circuits)
    assert one.circuits == layer.qnn.estimate_cost(3, weight_gradients=True).circuits


def test_a_circuit_without_inputs_finds_a_ground_state():
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("a"), 0)
    layer = QNNLayer(QNN(circuit, Observables.fixed_z(1, 1), inputs=[]), [0.5])
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    for _ in range(40):
        optimizer.zero_grad()
        layer(torch.empty(0)).backward()
        optimizer.step()
    assert layer.weights.item() == pytest.approx(np.pi, abs=1e-4)


def test_expectations_are_the_table():
    layer, x = paper_layer(), rows(2).requires_grad_()
    states = reference.states(layer.qnn, x.detach().numpy(), layer.weights.detach().numpy())
    labels = layer.qnn.observables.paulis.labels()
    expected = [[psi.expectation_value(Pauli(p)).real for p in labels] for psi in states]
    np.testing.assert_allclose(layer.expectations(x).detach(), expected, atol=1e-10)
    assert torch.autograd.gradcheck(layer.expectations, (x,))


def test_a_copy_has_its_own_parameters_and_the_same_cap():
    layer = paper_layer(shots=16, max_qpu_seconds=3)
    twin = copy.deepcopy(nn.Sequential(layer))[0]
    torch.testing.assert_close(twin.state_dict(), layer.state_dict())
    with torch.no_grad():
        twin.weights += 1
    assert not torch.equal(twin.weights, layer.weights)
    twin(rows(1))
    assert layer.qnn.usage.jobs == 1
    with pytest.raises(BudgetError):
        layer(rows(1))


def test_state_dict_round_trip_through_npz(tmp_path):
    layer, other, x = paper_layer(), paper_layer(), rows(3)
    assert list(layer.state_dict()) == ["weights", "observable"]
    assert not torch.equal(other(x), layer(x))
    np.savez(tmp_path / "layer.npz", **layer.state_dict())
    with np.load(tmp_path / "layer.npz") as arrays:
        other.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    assert torch.equal(other(x), layer(x))


def test_torch_seed_sets_the_initial_parameters():
    first = paper_layer().state_dict()
    torch.manual_seed(0)
    torch.testing.assert_close(paper_layer().state_dict(), first)


def test_parameter_groups_give_observables_their_own_rate():
    layer = paper_layer()
    model = nn.Sequential(nn.Linear(2, 2).double(), layer)
    groups = parameter_groups(model, observable_lr=0.1)
    assert [len(group["params"]) for group in groups] == [3, 1]
    before = copy.deepcopy(layer)
    model(rows(4)).square().sum().backward()
    torch.optim.SGD(groups, lr=0.01).step()
    torch.testing.assert_close(layer.weights, before.weights - 0.01 * layer.weights.grad)
    torch.testing.assert_close(layer.observable, before.observable - 0.1 * layer.observable.grad)
    assert layer.parameter_groups(0.5)[0] == {"params": [layer.weights], "lr": 0.5}


def test_changing_an_input_before_backward_is_an_error():
    layer, x = paper_layer(), rows(2)
    outputs = layer(x)
    x += 1
    with pytest.raises(RuntimeError, match="inplace"):
        outputs.sum().backward()


def test_second_derivatives_by_the_observable():
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("x"), 0)
    qnn = QNN(circuit, Observables.from_paulis(["Z"]))
    layer = QNNLayer(qnn, initial_observable=[[2.0]], dtype=torch.float64)
    x = torch.tensor([[0.7]], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(layer(x).square().sum(), layer.observable, create_graph=True)
    by_b, by_x = torch.autograd.grad(slope.sum(), [layer.observable, x])
    assert by_b.item() == pytest.approx(2 * np.cos(0.7) ** 2)
    assert by_x.item() == pytest.approx(-4 * np.sin(1.4))

    layer, x = paper_layer(Observables.chain(4, 2, 2)).requires_grad_(False), rows(2)
    b = layer.observable.clone().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda b: layer(x, b) ** 3, b, fast_mode=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The .grad attribute")
def test_a_compiled_model_does_what_the_eager_one_does():
    model = nn.Sequential(nn.Linear(2, 2, dtype=torch.float64), paper_layer(), nn.Tanh())
    x, results = rows(3), []
    for call in (model, torch.compile(model, backend="aot_eager")):
        outputs = call(x)
        results.append([outputs, *torch.autograd.grad(outputs.sum(), list(model.parameters()))])
    torch.testing.assert_close(*results)


def test_rows_that_are_states_or_amplitudes():
    circuit, family = real_amplitudes(2, reps=1), Observables.full(2, 2)
    layer = QNNLayer(QNN(circuit, family, "amplitudes"), dtype=torch.float64)
    w, b = (each.detach().numpy() for each in layer.parameters())
    cotangent = np.array([[1.0, 2], [0, 0], [-1, 0.5]])
    for x in (reference.random_states(0, 2, 3, "mixed"), rows(3)):
        (found,) = torch.autograd.grad(layer(x), layer.weights, torch.tensor(cotangent))
        np.testing.assert_allclose(found, layer.qnn.backward(x, w, b, cotangent).weights)
    with pytest.raises(ValueError, match="no gradient by rows"):
        layer(rows(3).requires_grad_()).sum().backward()


def test_a_layer_pickles_unless_it_is_capped():
    layer, x = paper_layer(), rows(2)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), layer(x))
    with pytest.raises(TypeError, match="double the cap"):
        pickle.dumps(paper_layer(max_qpu_seconds=10))


def test_second_derivatives_are_refused_and_not_silently_wrong():
    layer, x = paper_layer(), rows(2).requires_grad_()
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([torch.zeros(4, 3)], r"x must be shaped \(\.\.\., 2\), got \(4, 3\)"),
        ([torch.tensor(1.0)], "x must be shaped"),
        ([np.zeros((1, 2))], "got ndarray"),
        ([torch.zeros(1, 2, dtype=torch.complex64)], "complex64"),
        ([torch.full((1, 2), torch.nan)], "finite"),
        ([torch.zeros(3, 2), torch.zeros(3, 8)], r"observable must be shaped \(\.\.\., 2, 4\)"),
        ([torch.zeros(3, 2), torch.zeros(2, 2, 4)], "broadcast"),
        ([torch.zeros(3, 2), torch.full((2, 4), torch.inf)], "observable must be finite"),
    ],
)
def test_bad_input_is_refused_before_any_job(arguments, message):
    layer = paper_layer()
    with pytest.raises(ValueError, match=message):
        layer(*arguments)
    assert layer.qnn.usage.jobs == 0


def test_bad_construction():
    with pytest.raises(ValueError, match="qnn must be a QNN"):
        QNNLayer(layered_circuit())
    with pytest.raises(ValueError, match=r"initial_weights must be shaped \(8,\)"):
        QNNLayer(paper_layer().qnn, [0.0])


def test_without_torch_the_error_names_the_extra():
    code = "import sys; sys.modules['torch'] = None; import qiskit_learnobs.torch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in done.stderr

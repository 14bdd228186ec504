"""A `QNN` as a PyTorch layer."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from qiskit_learnobs.arrays import Array, real_array
from qiskit_learnobs.circuits.state_preparation import States
from qiskit_learnobs.errors import require_extra
from qiskit_learnobs.observables import Observables
from qiskit_learnobs.qnn import QNN

require_extra("torch", "torch")

import torch  # noqa: E402
from torch import Tensor, nn  # noqa: E402

__all__ = ["QNNLayer", "parameter_groups"]


class QNNLayer(nn.Module):
    """``f_k(x) = Σ_P c_kP(observable)·<P>(x, weights)``, from (..., inputs) to (..., outputs).

    A forward pass measures the table ``<P>`` and nothing else. The backward pass runs shifted
    circuits only for the inputs and weights that need a gradient; the observable's needs none.

    Args:
        qnn: The network, on any backend. Copies of the layer share it, and so its usage and cap.
        initial_weights: Shaped (weights,). By default standard normal, from torch's generator.
        initial_observable: Shaped ``qnn.observables.shape``. By default `Observables.random`.
        dtype: Of the parameters. Circuits are evaluated in float64 in any case.
    """

    def __init__(
        self,
        qnn: QNN,
        initial_weights: ArrayLike | Tensor | None = None,
        initial_observable: ArrayLike | Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(qnn, QNN):
            raise ValueError(f"qnn must be a QNN, got {type(qnn).__name__}.")
        if initial_weights is None:
            initial_weights = torch.randn(qnn.num_weights)
        if initial_observable is None:
            initial_observable = qnn.observables.random(int(torch.randint(2**62, ())))
        self.qnn = qnn
        self.weights = _parameter("initial_weights", initial_weights, (qnn.num_weights,), dtype)
        self.observable = _parameter(
            "initial_observable", initial_observable, qnn.observables.shape, dtype
        )

    def forward(self, x: Tensor | Sequence[Any], observable: Tensor | None = None) -> Tensor:
        """The outputs for ``x``, in the wider of its dtype and the parameters'.

        ``x`` may also be a list of states, as for `QNN`. ``observable``, shaped (..., outputs,
        parameters), stands in for the layer's own. Its leading axes broadcast against those of
        ``x``, at no further circuit.
        """
        if torch.compiler.is_compiling():  # circuits run outside the compiled graph
            return torch.compiler.disable(self._forward)(x, observable)
        return self._forward(x, observable)

    def expectations(self, x: Tensor | Sequence[Any]) -> Tensor:
        """``<P>`` for each of ``qnn.observables.paulis``, shaped (..., Paulis), differentiable."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._expectations)(x)
        return self._expectations(x)

    def parameter_groups(
        self, lr: float | None = None, observable_lr: float | None = None
    ) -> list[dict[str, Any]]:
        """`parameter_groups` of this layer alone."""
        return parameter_groups(self, lr, observable_lr)

    def extra_repr(self) -> str:
        return repr(self.qnn)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copied connection would have a cap of its own, and a session that never closes.
        memo[id(self.qnn)] = self.qnn
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(deepcopy(self.__dict__, memo))
        return twin

    def _forward(self, rows: Tensor | Sequence[Any], observable: Tensor | None) -> Tensor:
        b = self.observable if observable is None else observable
        family = self.qnn.observables
        x, states = self._checked(rows)
        _check_tensor("observable", b, family.shape)
        try:
            np.broadcast_shapes(x.shape[:-1], b.shape[:-2])
        except ValueError:
            raise ValueError(
                f"The leading axes of x {tuple(x.shape)} and observable {tuple(b.shape)} "
                "must broadcast against each other."
            ) from None
        coefficients = _Coefficients.apply(b, family)
        table = _Table.apply(x, self.weights, self.qnn, states)
        if b.ndim == 2:
            outputs = table @ coefficients.T
        else:
            outputs = (coefficients @ table.unsqueeze(-1)).squeeze(-1)
        return outputs.to(x.device, torch.promote_types(x.dtype, b.dtype))

    def _expectations(self, rows: Tensor | Sequence[Any]) -> Tensor:
        x, states = self._checked(rows)
        table = _Table.apply(x, self.weights, self.qnn, states)
        return table.to(x.device, torch.promote_types(x.dtype, self.weights.dtype))

    def _checked(self, x: Tensor | Sequence[Any]) -> tuple[Tensor, States | None]:
        """The inputs, which for states have no columns, and the states."""
        if (
            not isinstance(x, Tensor)
            and (states := self.qnn.states_of(x, encode=False)) is not None
        ):
            return self.weights.new_empty((len(states), 0)), states
        is_encoded = self.qnn.uses_amplitude_encoding
        tail = x.shape[-1:] if isinstance(x, Tensor) and is_encoded else (self.qnn.num_inputs,)
        checked = _check_tensor("x", x, tail)
        return checked, None


def parameter_groups(
    model: nn.Module, lr: float | None = None, observable_lr: float | None = None
) -> list[dict[str, Any]]:
    """Two optimiser groups: all of a model's other parameters, then its layers' observables.

    Give both to one optimiser, or one to each. A rate left at None is the optimiser's own.
    """
    observables = {
        id(parameter)
        for layer in model.modules()
        if isinstance(layer, QNNLayer)
        for name, parameter in layer.named_parameters()
        if "observable" in name.split(".")  # torch.nn.utils.parametrize nests the name
    }
    return [
        {"params": [p for p in model.parameters() if (id(p) in observables) == chosen]}
        | ({} if rate is None else {"lr": rate})
        for chosen, rate in ((False, lr), (True, observable_lr))
    ]


class _Table(torch.autograd.Function):
    """``<P>(x, weights)``, in float64 on the CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, qnn: QNN, states: States | None) -> Tensor:
        rows, width = _rows(x), len(qnn.observables.paulis)
        table = (
            qnn.expectations(states or rows, _array(weights)) if len(rows) else np.empty((0, width))
        )
        measured = torch.from_numpy(table.reshape(*x.shape[:-1], width))
        ctx.qnn, ctx.table, ctx.states = qnn, table.copy(), states
        ctx.save_for_backward(x, weights)
        return measured

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "QNNLayer has first derivatives only by its inputs and weights; "
                "create_graph=True is not supported."
            )
        x, weights = ctx.saved_tensors
        need_x, need_weights, *_ = ctx.needs_input_grad
        rows, by_table = _rows(x), _rows(cotangent)
        by_x, by_weights = np.zeros(rows.shape), np.zeros(weights.shape)
        live = by_table[:, 1:].any(axis=1)  # rows that the loss ignores are not shifted
        if live.any():
            by_weights, by_live = ctx.qnn.pull_back(
                (ctx.states or rows)[live],
                _array(weights),
                ctx.table[live],
                by_table[live],
                input_gradients=need_x,
                weight_gradients=need_weights,
            )
            if need_x:
                by_x[live] = by_live
        return (
            torch.from_numpy(by_x).reshape(x.shape).to(x) if need_x else None,
            torch.from_numpy(by_weights).to(weights) if need_weights else None,
            None,
            None,
        )


class _Coefficients(torch.autograd.Function):
    """The Pauli coefficients of observable parameters, in float64 on the CPU."""

    @staticmethod
    def forward(ctx: Any, b: Tensor, family: Observables) -> Tensor:
        ctx.family, ctx.kind = family, (b.device, b.dtype)
        shape = (*b.shape[:-1], len(family.paulis))
        if not b.shape[:-2].numel():
            return torch.zeros(shape, dtype=torch.float64)
        values = real_array("observable", _array(b))
        if b.ndim > 3:
            values = values.reshape(b.shape[:-2].numel(), *family.shape)
        return torch.from_numpy(family.coefficients(values).reshape(shape))

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        if torch.is_grad_enabled():
            return _Transposed.apply(cotangent, ctx.family).to(*ctx.kind), None
        return torch.from_numpy(ctx.family.pull_back(_array(cotangent))).to(*ctx.kind), None


class _Transposed(torch.autograd.Function):
    """The transpose of `_Coefficients`. Each is the other's derivative, to any order."""

    @staticmethod
    def forward(ctx: Any, cotangent: Tensor, family: Observables) -> Tensor:
        ctx.family = family
        return torch.from_numpy(family.pull_back(_array(cotangent)).copy())

    @staticmethod
    def backward(ctx: Any, b: Tensor) -> tuple[Tensor | None, None]:
        return None if ctx.family.is_fixed else _Coefficients.apply(b, ctx.family), None


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def _rows(tensor: Tensor) -> Array:
    return _array(tensor).reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _check_tensor(name: str, value: object, tail: tuple[int, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.is_complex():
        got = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a real torch.Tensor, got {got}.")
    if value.shape[-len(tail) :] != tail:
        shape = ", ".join(map(str, tail))
        raise ValueError(f"{name} must be shaped (..., {shape}), got {tuple(value.shape)}.")
    return value


def _parameter(
    name: str, value: ArrayLike | Tensor, shape: tuple[int, ...], dtype: torch.dtype | None
) -> nn.Parameter:
    array = real_array(name, _array(value) if isinstance(value, Tensor) else value)
    if array.shape != shape:
        raise ValueError(f"{name} must be shaped {shape}, got {array.shape}.")
    return nn.Parameter(torch.empty(shape, dtype=dtype).copy_(torch.tensor(array.copy())))

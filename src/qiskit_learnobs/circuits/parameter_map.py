"""The map from inputs and weights to rotation angles, and its vector-Jacobian product.

Parameter expressions are converted to text, such as ``2*p0*sin(p1)``, which is parsed and never
executed.
"""

import ast
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression
from scipy.sparse import csr_array

from qiskit_learnobs.arrays import Array, Indices, Mask

Formula = Callable[[Sequence[Any]], Any]

_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
# Qiskit's method, and a NumPy function that is analytic near the real axis (for the complex step).
_FUNCTIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "sin": ("sin", np.sin),
    "cos": ("cos", np.cos),
    "tan": ("tan", np.tan),
    "asin": ("arcsin", np.arcsin),
    "acos": ("arccos", np.arccos),
    "atan": ("arctan", np.arctan),
    "exp": ("exp", np.exp),
    "log": ("log", np.log),
    "abs": ("abs", lambda z: z * np.sign(z.real)),
    "sign": ("sign", lambda z: np.sign(z.real)),
    "conj": ("conjugate", np.positive),
}
_COMPLEX_STEP = 1e-30  # f'(a) = Im f(a + ih) / h has no cancellation error


class ParameterMap:
    """The map from ``values`` (rows, parameters) to ``angles`` (rows, slots).

    Expressions of the same form, such as the products of a feature map, are evaluated in one batch.
    If the slots are the parameters in order, arrays are returned without a copy.

    Args:
        expressions: The angle of each slot.
        parameters: The parameters, in the column order of ``values``.
    """

    def __init__(
        self, expressions: Sequence[ParameterExpression], parameters: Sequence[Parameter]
    ) -> None:
        column_indices = {parameter: column for column, parameter in enumerate(parameters)}
        self._shape = len(expressions), len(parameters)
        self._arguments: list[list[int]] = []
        forms: dict[tuple[str, int], list[int]] = defaultdict(list)
        for slot, expression in enumerate(expressions):
            arguments = sorted(expression.parameters, key=column_indices.__getitem__)
            self._arguments.append([column_indices[argument] for argument in arguments])
            forms[format_expression(expression, arguments), len(arguments)].append(slot)
        self._first_columns = np.array([columns[0] for columns in self._arguments], dtype=np.intp)
        identity_slots = np.array(forms.pop(("p0", 1), []), dtype=np.intp)
        self._identity_scatter = self._build_scatter_matrix(
            identity_slots, self._first_columns[identity_slots], len(expressions)
        )
        self._is_identity = not forms and np.array_equal(
            self._first_columns, range(len(parameters))
        )
        self._forms = []
        for (text, arity), slots in forms.items():
            columns = np.array([self._arguments[slot] for slot in slots]).T
            scatters = [
                self._build_scatter_matrix(np.arange(len(slots)), indices, len(slots))
                for indices in columns
            ]
            self._forms.append(
                (text, parse_formula(text, arity), np.array(slots), columns, scatters)
            )

    def __call__(self, values: Array) -> Array:
        if self._is_identity:
            return values
        angles = values.take(self._first_columns, axis=1)
        for text, formula, slots, columns, _ in self._forms:
            with np.errstate(all="ignore"):
                angles[:, slots] = result = formula([values[:, indices] for indices in columns])
            _check_finite(result, f"The angle {text}")
        return angles

    def get_dependent_slots(self, parameters: Mask) -> Mask:
        """Return a mask of the slots that depend on any selected parameter.

        Args:
            parameters: Mask of the selected parameters.
        """
        return np.array([parameters[columns].any() for columns in self._arguments], dtype=bool)

    def pull_back(self, values: Array, gradient: Array, parameter_mask: Mask) -> Array:
        """Apply the chain rule, and return the gradient with respect to ``values``.

        Args:
            values: Parameter values, shaped (rows, parameters).
            gradient: The gradient with respect to the angles, shaped (rows, slots).
            parameter_mask: The parameters to differentiate. Other result columns are invalid.
        """
        if self._is_identity:
            return gradient
        result = gradient @ self._identity_scatter
        for text, formula, slots, columns, scatters in self._forms:
            arguments = [values[:, indices] for indices in columns]
            for index, scatter in enumerate(scatters):
                if (is_required := parameter_mask[columns[index]]).any():
                    perturbed = [
                        *arguments[:index],
                        arguments[index] + _COMPLEX_STEP * 1j,
                        *arguments[index + 1 :],
                    ]
                    with np.errstate(all="ignore"):
                        derivative = np.where(
                            is_required, np.imag(formula(perturbed)) / _COMPLEX_STEP, 0.0
                        )
                    _check_finite(derivative, f"The derivative of the angle {text}")
                    result += (gradient[:, slots] * derivative) @ scatter
        return result

    def _build_scatter_matrix(
        self, rows: Indices, columns: Indices, num_rows: int
    ) -> Array | csr_array:
        matrix = csr_array((np.ones(len(rows)), (rows, columns)), shape=(num_rows, self._shape[1]))
        return matrix.toarray() if num_rows * self._shape[1] <= 2**14 else matrix


def format_expression(expression: ParameterExpression, arguments: Sequence[Parameter]) -> str:
    """Format an expression as text with positional parameter names.

    Args:
        expression: The expression to format.
        arguments: Its parameters, which become ``p0``, ``p1``, ...
    """
    if expression.is_symbol():
        return "p0"
    # Qiskit rejects a substitution onto an existing name, so use names longer than all of those.
    prefix = "p" * (1 + max(len(argument.name) for argument in arguments))
    renamed = {old: Parameter(f"{prefix}{index}") for index, old in enumerate(arguments)}
    return str(expression.subs(renamed)).replace(prefix, "p")


def parse_formula(text: str, arity: int) -> Formula:
    """Parse text into a function of a sequence of arrays or Qiskit parameters.

    Args:
        text: An expression in the syntax of `format_expression`.
        arity: Number of arguments.

    Raises:
        ValueError: ``text`` is not real arithmetic on those arguments.
    """
    try:
        return _compile_node(ast.parse(text, mode="eval").body, arity)
    except SyntaxError, ValueError, OverflowError, RecursionError, MemoryError:
        raise ValueError(
            f"An angle must be real arithmetic on its parameters; got {text[:80]!r}."
        ) from None


def _compile_node(node: ast.expr, arity: int) -> Formula:
    match node:
        case ast.Constant(value=int() | float() as number):
            value = float(number)
            return lambda _: value
        case ast.Name(id=name) if name[0] == "p" and int(name[1:]) in range(arity):
            return operator.itemgetter(int(name[1:]))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _compile_node(operand, arity)
            return lambda arguments: -inner(arguments)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            apply = _OPERATORS[type(op)]
            first, second = _compile_node(left, arity), _compile_node(right, arity)
            return lambda arguments: apply(first(arguments), second(arguments))
        case ast.Call(func=ast.Name(id=name), args=[operand], keywords=[]) if name in _FUNCTIONS:
            inner = _compile_node(operand, arity)
            return lambda arguments: _apply_function(name, inner(arguments))
    raise ValueError


def _apply_function(name: str, value: Any) -> Any:
    method, function = _FUNCTIONS[name]
    return getattr(value, method)() if isinstance(value, ParameterExpression) else function(value)


def _check_finite(result: Array, description: str) -> None:
    if not np.isfinite(result).all():
        row = np.argwhere(~np.isfinite(result))[0, 0]
        raise ValueError(
            f"{description} is NaN or infinite for row {row} of X at the current weights."
        )

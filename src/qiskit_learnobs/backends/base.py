"""The interface between the `Executor` and the backends.

A backend compiles each program once, and then runs jobs. No code outside this package depends on
which backend that is.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from qiskit import QuantumCircuit

from qiskit_learnobs.arrays import Array, Codes, Indices, Mask
from qiskit_learnobs.circuits import Program
from qiskit_learnobs.circuits.layout import Layout
from qiskit_learnobs.circuits.lowering import LoweringMode
from qiskit_learnobs.measurement.packed_bits import Words, compute_parity_means
from qiskit_learnobs.measurement.usage import Usage
from qiskit_learnobs.observables import Paulis

type Tiles = Sequence[tuple[int, ...]]

REFIT_ADVICE = "To move the model, call refit_observables (or `learnobs refit`)."

_SAMPLING_BACKENDS = "'aer_shots', 'aer_noisy', 'statevector_noisy' or 'ibm'"
_BACKENDS_BY_INSTRUCTION = {
    "reset": f"'aer_statevector', {_SAMPLING_BACKENDS}",
    "measure": f"{_SAMPLING_BACKENDS}, with shots",
}


class PauliPub(NamedTuple):
    """Paulis to measure on a program. Each row of ``angles`` counts as one circuit.

    Attributes:
        paulis: One or more Paulis other than the identity. They share one measurement basis and
            its shots, except in exact runs of a program with an adjoint gradient, which take any
            list. The same few lists recur, so they are good cache keys.
        angles: Finite and C-contiguous, shaped (rows, program.num_slots), with at least one row.
            A slot may belong to no gate. The pubs of one job may share this array.
        rows: The index of each row in the `Measurements`. If None, pubs that share their program
            and their ``angles`` are the same rows, and others follow in order.
        bases: For classical shadows, the Pauli codes that each row's angles rotate into Z, shaped
            (rows, qubits). Rows with the same index are then the shots of one state.
    """

    paulis: Paulis
    angles: Array
    rows: Indices | None = None
    bases: Codes | None = None

    @property
    def basis(self) -> Codes:
        """The Pauli code that each qubit is measured in, and 0 where it is not measured."""
        return self.paulis.codes.max(axis=0)


class PauliPubResult(NamedTuple):
    """The result of one `PauliPub`: expectation values, bits, or both.

    Attributes:
        values: The expectation values of the pub's Paulis, shaped (rows, Paulis).
        bits: Packed as in `measurement.packed_bits`, shaped (rows, program.num_qubits, words).
        shots: The number of samples behind each row, over all tiles; None for exact values.
    """

    values: Array | None
    bits: Words | None = None
    shots: int | None = None

    def get_values(self, pub: PauliPub) -> Array:
        """Return ``values``, or compute them from the bits if there are none."""
        if self.values is not None:
            return self.values
        assert self.bits is not None and self.shots is not None
        return compute_parity_means(self.bits, pub.paulis.codes > 0, self.shots)


class CompiledProgram(ABC):
    """One program, compiled for one backend.

    Attributes:
        tiles: The physical qubits of each copy of the circuit; empty without a device.
        degraded_qubits: Those of them whose error rates are far above the device's median.
        has_adjoint: Whether the backend holds the state, so that exact runs need neither
            measurement bases nor parameter shifts.
    """

    tiles: Tiles = ()
    degraded_qubits: Sequence[int] = ()
    has_adjoint = False

    @property
    def tile_count(self) -> int:
        """The number of copies of the circuit in one execution."""
        return len(self.tiles) or 1

    @abstractmethod
    def get_max_circuits(self, shots: int | None) -> int:
        """Return the maximum number of circuits in one job."""

    @abstractmethod
    def estimate_usage(self, circuit_count: int, shots: int | None) -> Usage:
        """Estimate the usage of one job with ``shots`` samples of each circuit."""

    def compute_adjoint_gradient(self, pub: PauliPub, cotangent: Array, slots: Mask) -> Array:
        """Compute ``Σ_P cotangent[r, P] · ∂<P>/∂angles[r, s]``, shaped (rows, slots).

        This requires ``has_adjoint``. Columns outside the mask ``slots`` may be left at 0.
        """
        raise NotImplementedError


class JobRequest(NamedTuple):
    """The content of one job.

    Attributes:
        pubs: Each pub, with the program that it runs on.
        shots: The exact number of samples of each circuit. None means exact values, or the default
            of an Estimator that does not expose it.
        seed: Determines a simulator's noise, which is independent between rows and between pubs,
            and which surplus samples of the tiles are dropped.
        keep_bits: Whether the results should hold bits, if the backend provides them.
    """

    pubs: Sequence[tuple[Any, PauliPub]]
    shots: int | None
    seed: int = 0
    keep_bits: bool = False

    @property
    def circuit_count(self) -> int:
        """The number of rows in all pubs."""
        return sum([len(pub.angles) for _, pub in self.pubs])

    @property
    def usage(self) -> Usage:
        """The estimated usage."""
        return get_max_usage({program for program, _ in self.pubs}, self.circuit_count, self.shots)

    @property
    def tiles(self) -> list[tuple[int, ...]]:
        """The physical qubits of each copy, if all programs share them."""
        tiles = {tuple(program.tiles) for program, _ in self.pubs}
        return list(tiles.pop()) if len(tiles) == 1 else []

    @property
    def tile_count(self) -> int:
        """The smallest number of tiles of any program, which determines the executions of all."""
        return min(program.tile_count for program, _ in self.pubs)


class Backend(ABC):
    """A device or simulator. Creating one sends no job and opens no session.

    Attributes:
        name: Identifies it in model files and in the store. It never contains a secret.
        num_qubits: The width of its device, or None for a simulator without one.
        shots: The default shots per circuit; None for exact values.
        seed: The seed that the user gave its simulator, for calls without a seed of their own.
        noisy: Whether it is known to have gate or readout errors.
        billed: Whether it is IBM hardware, where every job is capped and every result is stored.
        loads_states: Whether a program may start from given amplitudes.
    """

    name: str
    num_qubits: int | None = None
    shots: int | None = None
    seed: int | None = None
    noisy = False
    billed = False
    loads_states = False

    def runs_as_written(self, circuit: QuantumCircuit) -> bool:
        """Return whether the simulator must receive the user's own gates of ``circuit``."""
        return False

    def select_lowering_mode(self, layout: Layout | None) -> LoweringMode:
        """Return what a circuit with ``layout`` must preserve, unless it `runs_as_written`."""
        return LoweringMode.IDEAL

    @abstractmethod
    def compile_program(self, program: Program, tiles: Tiles | None = None) -> CompiledProgram:
        """Compile ``program``, on ``tiles`` if given, or raise if the backend cannot run it."""

    @abstractmethod
    def run(self, request: JobRequest, booking: Any = None) -> list[PauliPubResult]:
        """Run one job, and return a result for each pub.

        A billed backend keeps the job's state and its raw result in the store's ``booking``.
        """

    def replay(
        self, request: JobRequest, stored: Sequence[PauliPubResult], record: Any
    ) -> list[PauliPubResult]:
        """Return what `run` would have, given the ``stored`` results of the job's ``record``."""
        return list(stored[: len(request.pubs)])

    def close(self) -> None:  # noqa: B027 (most backends open nothing)
        """Close what the backend opened, and nothing that the user did."""


class RemoteBackend(Backend):
    """A billed backend, whose jobs outlive the process.

    Attributes:
        mitigates: Whether its results are mitigated values, which serve no other Paulis.
        service: The client's service, through which its jobs can be tracked.
    """

    billed = noisy = True
    mitigates: bool
    service: Any

    @property
    @abstractmethod
    def identity(self) -> Any:
        """The requested configuration as JSON. Unlike ``name``, it does not follow the queues."""

    @abstractmethod
    def switch_device(self, name: str) -> None:
        """Compile later programs for the device ``name``, unless it no longer exists."""

    @abstractmethod
    def begin_call(self, store: Any, call: Any, budget: Any) -> None:
        """Start a call, and close the sessions that a killed process left open."""

    @abstractmethod
    def end_call(self) -> None:
        """Close and bill the sessions of the call. Service errors are not raised."""


def get_max_usage(
    programs: Iterable[CompiledProgram], circuit_count: int, shots: int | None
) -> Usage:
    """Estimate the usage of one job at the price of its most expensive program."""
    usages = (program.estimate_usage(circuit_count, shots) for program in programs)
    return max(usages, key=lambda usage: (usage.shots, usage.qpu_seconds))


def build_instruction_error(instruction: str, backend: str) -> ValueError:
    """Build the error for a reset, measurement or control flow that ``backend`` cannot run."""
    alternatives = _BACKENDS_BY_INSTRUCTION.get(
        instruction, f"'aer_shots', or on 'aer_noisy' or 'ibm' if the device has {instruction!r}"
    )
    return ValueError(
        f"The circuit has the instruction {instruction!r}, which {backend} cannot run. It runs on "
        f"backend={alternatives}."
    )

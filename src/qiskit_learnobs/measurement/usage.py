"""Backend usage, and its estimation in the units that IBM bills."""

from dataclasses import dataclass
from math import ceil


@dataclass(frozen=True, slots=True)
class Usage:
    """The actual or estimated usage of a backend.

    Attributes:
        jobs: Calls of the Estimator's ``run``.
        circuits: Parameter bindings, counted once per measurement basis.
        shots: Executions that IBM would bill; 0 for exact simulation.
        qpu_seconds: The time that IBM reports if available, else an estimate from the shots.
    """

    jobs: int = 0
    circuits: int = 0
    shots: int = 0
    qpu_seconds: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.jobs + other.jobs,
            self.circuits + other.circuits,
            self.shots + other.shots,
            self.qpu_seconds + other.qpu_seconds,
        )

    def __sub__(self, other: Usage) -> Usage:
        return self + other * -1

    def __mul__(self, factor: int) -> Usage:
        return Usage(
            self.jobs * factor,
            self.circuits * factor,
            self.shots * factor,
            self.qpu_seconds * factor,
        )

    def __str__(self) -> str:
        return (
            f"{self.jobs:,} {'job' if self.jobs == 1 else 'jobs'}, {self.circuits:,} circuits, "
            f"{self.shots:,} shots, about {self.qpu_seconds:,.1f} QPU seconds"
        )

    def _repr_html_(self) -> str:
        return (
            "<table><tr><th>jobs</th><th>circuits</th><th>shots</th><th>QPU seconds</th></tr>"
            f"<tr><td>{self.jobs:,}</td><td>{self.circuits:,}</td><td>{self.shots:,}</td>"
            f"<td>about {self.qpu_seconds:,.1f}</td></tr></table>"
        )


@dataclass(frozen=True)
class BillingRates:
    """A model of IBM's billed time in seconds, fitted to usage that its users have published.

    Attributes:
        repetition_delay: The device's delay between two executions.
        duration: The duration of the circuit, including measurement.
        seconds_per_job: The fixed overhead of a job.
        seconds_per_binding: The overhead of a parameter binding.
    """

    repetition_delay: float = 250e-6
    duration: float = 0.0
    seconds_per_job: float = 2.7
    seconds_per_binding: float = 0.2e-3

    @property
    def seconds_per_execution(self) -> float:
        return self.repetition_delay + max(15e-6, self.duration + 9e-6)

    def estimate_seconds(self, bindings: int, executions: int) -> float:
        """Estimate the duration of one job, before IBM's rounding.

        Args:
            bindings: Number of parameter bindings.
            executions: Total shots over all bindings.
        """
        variable = bindings * self.seconds_per_binding + executions * self.seconds_per_execution
        return self.seconds_per_job + variable

    def estimate_usage(self, circuits: int, executions: int) -> Usage:
        """Estimate the usage of one job, rounded up to whole seconds.

        Args:
            circuits: Number of parameter bindings, counted once per measurement basis.
            executions: Total shots over all circuits. 0 means exact simulation, which is free.
        """
        if not executions:
            return Usage(1, circuits)
        seconds = float(ceil(self.estimate_seconds(circuits, executions)))
        return Usage(1, circuits, executions, seconds)

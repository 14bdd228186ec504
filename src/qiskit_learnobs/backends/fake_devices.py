"""IBM's snapshots of its devices."""

from functools import lru_cache

from qiskit.providers import BackendV2
lazy from qiskit_ibm_runtime import fake_provider

from qiskit_learnobs.errors import unknown


def fake_backend(name: str, noise_scale: float = 1.0) -> BackendV2:
    """Load IBM's snapshot of a device.

    Args:
        name: A name such as "fake_fez".
        noise_scale: Multiplies every gate and readout error, and divides T1 and T2. Broken qubits
            and couplings stay broken.
    """
    classes = {
        fake.backend_name: fake
        for fake in vars(fake_provider).values()
        if isinstance(getattr(fake, "backend_name", None), str)
    }
    if name not in classes:
        raise unknown("fake device", name, sorted(classes))
    backend = classes[name]()
    if noise_scale != 1:
        target = backend.target
        for instruction, by_qubits in target.items():
            for qubits, properties in list(by_qubits.items()):
                if properties and properties.error and properties.error < 1:
                    properties.error = min(properties.error * noise_scale, 1.0)
                    target.update_instruction_properties(instruction, qubits, properties)
        qubit_properties = target.qubit_properties
        for qubit in qubit_properties:
            qubit.t1, qubit.t2 = (
                time / noise_scale if time and noise_scale else None
                for time in (qubit.t1, qubit.t2)
            )
        target.qubit_properties = qubit_properties
    return backend


get_shared_fake_backend = lru_cache(maxsize=4)(fake_backend)  # for profiles, which never modify it

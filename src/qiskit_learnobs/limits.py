"""Sizes past which input is refused at once."""

MAX_QUBITS = 1_024
MAX_GATES = 1_000_000
MAX_SHOTS = 10**9  # per circuit
MAX_PAULIS = 4**8  # in one family of observables
MAX_COEFFICIENTS = 2**24  # outputs × Paulis
MAX_MATRIX_QUBITS = 12  # for a dense matrix
MAX_TABLE_ENTRIES = 2**29  # rows × Paulis held at once
MAX_MODEL_BYTES = 2**26
MAX_NESTING = 32  # in JSON and YAML
MAX_SPEAKERS = 16  # each takes a qubit
MAX_RECORDINGS = 20_000  # their spectrograms fill 2.6 GB
MAX_SPEAKER_INFO_BYTES = 2**20
MAX_STUDY_ROWS = 100_000  # fits × tests of each
MAX_STUDY_LINE_BYTES = 2**20  # one record of a study's results
MAX_TABLE_BYTES = 2**29  # a CSV file
MAX_TABLE_LINES = 10_000_000
MAX_TABLE_COLUMNS = 20_000
MAX_YAML_BYTES = 2**16
MAX_YAML_VALUES = 100_000  # with aliases expanded
MAX_DENSITY_QUBITS = 12  # entangled qubits in an exact noisy simulation
MAX_STATE_QUBITS = 27  # simulated together by the built-in simulator
MAX_STUDY_DATA_ROWS = 10**7  # generated for one seed
MAX_TRIALS = 10_000  # of each variant, in `learnobs reproduce`
MAX_EPOCHS = 100_000  # likewise
MAX_MOONS_ROWS = 10**5
MAX_STUDY_WORKERS = 1_024

"""``python -m qiskit_learnobs`` is ``learnobs``."""

from qiskit_learnobs.cli import main

if __name__ == "__main__":
    main(prog_name="learnobs")

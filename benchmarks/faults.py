"""Seeded schedules of IBM faults and kills, audited in the stand-in's own ledger.

Run it from the project's root: python -m benchmarks.faults [FIRST_SEED] [SCHEDULES]
"""

import sys
from collections import Counter

from tests.standin.isolation import isolate, take_refusals


def main(first: int = 0, count: int = 200) -> int:
    isolate()
    from tests.standin.schedules import audit, draw

    totals, broken = Counter(), 0
    for seed in range(first, first + count):
        violations, counts = audit(draw(seed))
        totals.update(counts)
        if violations := violations + take_refusals():
            broken += 1
            print(f"seed {seed}: {'; '.join(violations)}", flush=True)
    for name, total in sorted(totals.items()):
        print(f"{name}: {total:g}")
    print(f"{broken} of {count} schedules broke a rule")
    return broken


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))

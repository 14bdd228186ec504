"""Seeded capped fits on the stand-in for IBM, with bills from 0.8 to 1.5 times the estimate.

usage: python -m benchmarks.capped_fits [FITS]

Each cap is the smallest that the fit's plan accepts, plus up to a fifth.
"""

import os
import sys
import tempfile
from bisect import bisect
from typing import NamedTuple

import numpy as np
from sklearn.datasets import make_moons

from qiskit_learnobs import QNNClassifier, from_dict, layered_circuit, shared_cap


class Outcome(NamedTuple):
    solver: str
    cap: float
    billed: float
    jobs: int
    planned_jobs: int
    lost_jobs: int
    has_model: bool
    accuracy: float


def capped_fit(service, seed):
    """One fit on a fresh ``service``. Odd seeds bill each job by a factor of its own."""
    rng = np.random.default_rng(seed)
    X, y = make_moons(int(rng.integers(30, 60)), noise=0.15, random_state=seed)
    model = QNNClassifier(
        layered_circuit(2, 1),
        observable="diagonal",
        solver=("alternating", "gradient", "observable")[seed % 3],
        shots=[None, 64][rng.integers(2)],
        max_epochs=int(rng.integers(3, 8)),
        batch_size=len(X),
        backend="ibm",
        random_state=seed,
    )
    least = bisect(
        range(128),
        False,
        key=lambda cap: not model.set_params(max_qpu_seconds=cap).plan(X, y).refusal,
    )
    model.set_params(max_qpu_seconds=(cap := round(least * rng.uniform(1, 1.2))))
    planned = model.plan(X, y).cost.jobs
    factors = rng.uniform(0.8, 1.5, size=planned)
    service.slowdown = factors.tolist() if seed % 2 else float(factors[0])
    model.fit(X, y)
    return Outcome(
        model.solver,
        cap,
        service.billed,
        len(service.jobs),
        planned,
        len(service.jobs) - len(service.completed),
        hasattr(model, "model_"),
        from_dict(model.to_dict()).score(*make_moons(500, noise=0.15, random_state=0)),
    )


def main(count=50):
    from tests.standin.isolation import isolate, take_refusals

    isolate()
    from qiskit_learnobs.backends.ibm import retry
    from tests.standin.ledger import Instance
    from tests.standin.server import StandIn

    retry.RETRY_POLICY = retry.RetryPolicy(poll_interval=0.002, initial_backoff=0.005)
    outcomes = []
    for seed in range(count):
        with StandIn() as service, tempfile.TemporaryDirectory() as store, shared_cap(10_000):
            os.environ.update(service.environment, LEARNOBS_STORE=store)
            service.instances = [Instance("paid", devices=("ibm_lagos",))]
            outcomes.append(capped_fit(service, seed))
        print(seed, outcomes[-1], flush=True)
    ended = sum(each.has_model for each in outcomes)
    over = sum(each.billed > each.cap for each in outcomes)
    cut = sum(each.jobs < each.planned_jobs for each in outcomes)
    lost = sum(each.lost_jobs for each in outcomes)
    print(f"{ended} of {count} ended with a model, {over} passed their cap, {cut} gave up jobs")
    print(f"{lost} jobs met their time limit")
    return bool(ended < count or over or lost or take_refusals())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

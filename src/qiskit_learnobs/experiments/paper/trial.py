"""Training one speaker network, with a checkpoint after every epoch."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.optim import Adam, Optimizer, RMSprop

from qiskit_learnobs import ObservableClassifier, Usage, one_run
from qiskit_learnobs.arrays import AnyArray, Indices
from qiskit_learnobs.experiments.paper.network import SpeakerNetwork, read_archive, stored_like
from qiskit_learnobs.experiments.paper.recordings import FRAMES, Floats
from qiskit_learnobs.experiments.paper.results import History
from qiskit_learnobs.torch import QNNLayer, parameter_groups

PREDICT_SHOTS = 1_024  # whose noise our recipe's last step allows for

_MEMORY = {RMSprop: ("square_avg",), Adam: ("exp_avg", "exp_avg_sq")}


class Split(NamedTuple):
    """Spectrograms or their features, with the speakers' indices."""

    X: Floats
    y: Indices
    X_test: Floats
    y_test: Indices


def read_history(path: Path, run: str) -> History:
    """The epochs that the checkpoint of ``run`` has finished; none if there is no checkpoint."""
    if not path.exists():
        return []
    try:
        header = read_archive(path)[0]
        if header.run != run:
            raise ValueError(f"{path} is from another run or trial.")
    except ValueError as error:
        raise ValueError(f"{error} Delete it to run this trial from its start.") from None
    return header.history


def train(
    network: SpeakerNetwork, data: Split, epochs: int, seed: int, path: Path, run: str
) -> Iterator[dict[str, Any]]:
    """Go on from the checkpoint at ``path``, if any, and yield the record of each epoch.

    All of an epoch's randomness comes from ``seed`` and its number, so a checkpoint holds none.
    """
    optimizers, history = _optimizers(network), read_history(path, run)
    if history:
        _restore(network, optimizers, path)
    for epoch in range(len(history), epochs):
        before = network.usage
        earlier = Usage(*(history[-1][key] for key in asdict(before))) if history else Usage()
        with one_run():  # until the checkpoint is written, a rerun gets the paid jobs back
            record = _scored_epoch(network, optimizers, data, seed, epoch, epochs)
            history.append(record | asdict(earlier + (network.usage - before)))
            memory = _memory(optimizers) if len(history) < epochs else {}
            network.save(path, run, history, memory)
        yield history[-1]


def _scored_epoch(
    network: SpeakerNetwork,
    optimizers: tuple[Optimizer, Optimizer],
    data: Split,
    seed: int,
    epoch: int,
    epochs: int,
) -> dict[str, Any]:
    rng = np.random.default_rng([seed, epoch])
    shot_seed = int(rng.integers(2**63))
    if network.qnn:
        network.qnn.reseed(shot_seed)
    record = {"epoch": epoch + 1} | train_epoch(network, optimizers, data, rng, epoch, epochs)
    if epoch + 1 == epochs and network.recipe.tuned:
        _finish(network, data)
    record["test_score"] = float(np.mean(network.logits(data.X_test).argmax(1) == data.y_test))
    if isinstance(network.head, QNNLayer):
        b = network.head.observable.detach().double().numpy()
        record["min_eigenvalue"], record["max_eigenvalue"] = _spectral_range(network.head, b)
    return record


def train_epoch(
    network: SpeakerNetwork,
    optimizers: tuple[Optimizer, Optimizer],
    data: Split,
    rng: np.random.Generator,
    epoch: int,
    epochs: int,
) -> dict[str, float]:
    """One pass in batches; the mean ``loss`` and ``score`` of the batches as they were met."""
    # Once it has freed a block this large, glibc keeps a step's memory for the next step instead
    # of faulting it in again, which took a quarter of an epoch.
    np.empty(31 * 2**20, np.uint8)
    network.train()
    X, y = torch.from_numpy(data.X), torch.from_numpy(data.y)
    batches = _batches(rng.permutation(len(y)), network.recipe.batch_size)
    total, right = 0.0, 0
    for step, batch in enumerate(batches):
        rates = network.recipe.rates((epoch + (step + 0.5) / len(batches)) / epochs)
        rows = torch.from_numpy(batch)
        features = X.index_select(0, rows)
        if network.recipe.tuned:  # who speaks does not depend on when
            features = features.roll(int(rng.integers(FRAMES)), dims=2)
        logits = network(features)
        loss = cross_entropy(logits, y[rows])
        network.zero_grad()
        loss.backward()
        for optimizer, rate in zip(optimizers, rates, strict=True):
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        total += loss.item() * len(rows)
        right += int((logits.argmax(1) == y[rows]).sum())
    return {"loss": total / len(y), "score": right / len(y)}


def cost(network: SpeakerNetwork, rows: int, test_rows: int, epochs: int) -> Usage:
    """The most that a trial's last ``epochs`` can spend."""
    qnn = network.qnn
    if qnn is None or not epochs:
        return Usage()
    epoch = qnn.estimate_cost(test_rows)
    sizes = [len(batch) for batch in _batches(np.arange(rows), network.recipe.batch_size)]
    for size in set(sizes):
        step = qnn.estimate_cost(size, input_gradients=True, weight_gradients=True)
        epoch += step * sizes.count(size)
    return epoch * epochs + (qnn.estimate_cost(rows) if network.recipe.tuned else Usage())


def _batches(order: Indices, most: int) -> list[Indices]:
    """Of nearly equal size: a last batch of one row would have no batch statistics."""
    return np.array_split(order, -(-len(order) // most))


def _optimizers(network: SpeakerNetwork) -> tuple[Optimizer, Optimizer]:
    """For the body and the head. Two RMSProps at one rate are the paper's single optimiser."""
    body, head = (group["params"] for group in parameter_groups(network))
    if not network.recipe.quantum:
        head = list(network.head.parameters())
        body = body[: -len(head)]
    # With PyTorch's epsilon of 1e-8, steps stay large as the loss vanishes.
    rmsprop, adam = partial(RMSprop, eps=1e-3, foreach=True), partial(Adam, foreach=True)
    return (
        adam(body) if network.recipe.tuned else rmsprop(body),
        rmsprop(head) if network.recipe.variant == "shared" else adam(head),
    )


def _spectral_range(layer: QNNLayer, b: AnyArray) -> tuple[float, float]:
    family = layer.qnn.observables
    if family.kind != "paulis":
        return family.spectral_range(family.coefficients(b))
    # A sum of one-qubit terms: each qubit adds ± the length of its (X, Z) coefficients.
    reach = np.hypot(*np.split(b[:, 1:], 2, axis=1)).sum(axis=1)
    return float((b[:, 0] - reach).min()), float((b[:, 0] + reach).max())


@torch.no_grad()
def _finish(network: SpeakerNetwork, data: Split) -> None:
    """Standardise the angles by the whole training set, and solve for the best observables."""
    encoded, layer = network.eval().encode_all(data.X), network.head
    network.norm.get_buffer("running_mean").copy_(encoded.mean(0))
    network.norm.get_buffer("running_var").copy_(encoded.var(0))
    if not isinstance(layer, QNNLayer):
        return
    qnn, angles = layer.qnn, network.angles(encoded).double().numpy()
    shots = min(qnn.shots or PREDICT_SHOTS, PREDICT_SHOTS)
    best = ObservableClassifier(qnn.observables, predict_shots=shots)
    best.fit(qnn.measure(angles, layer.weights.double().numpy()), data.y)
    layer.observable.copy_(torch.from_numpy(qnn.observables.from_operators(best.observables_)))


def _slots(optimizers: tuple[Optimizer, ...]) -> Iterator[tuple[str, Optimizer, torch.Tensor]]:
    for which, optimizer in enumerate(optimizers):
        for index, parameter in enumerate(optimizer.param_groups[0]["params"]):
            yield f"optimizer.{which}.{index}", optimizer, parameter


def _memory(optimizers: tuple[Optimizer, ...]) -> Mapping[str, AnyArray]:
    return {
        f"{name}.{key}": value.numpy()
        for name, optimizer, parameter in _slots(optimizers)
        for key, value in optimizer.state[parameter].items()
    }


def _restore(network: SpeakerNetwork, optimizers: tuple[Optimizer, ...], path: Path) -> None:
    arrays = read_archive(path)[1]
    try:
        network.restore(arrays)
        for name, optimizer, parameter in _slots(optimizers):
            models = {"step": torch.zeros(())} | dict.fromkeys(_MEMORY[type(optimizer)], parameter)
            optimizer.state[parameter] = {
                key: stored_like(model, arrays, f"{name}.{key}") for key, model in models.items()
            }
    except ValueError as error:
        raise ValueError(
            f"{path} is damaged: {error} Delete it to start the trial again."
        ) from None

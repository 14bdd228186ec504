"""The paper's hybrid speaker model, its variants' recipes, and its file."""

import io
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import cos, pi
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from scipy.special import softmax
from torch import Tensor, nn

from qiskit_learnobs import QNN, Observables, Usage, layered_circuit
from qiskit_learnobs.arrays import AnyArray, Array
from qiskit_learnobs.errors import check_choice, check_count
from qiskit_learnobs.experiments.paper.experiment import FORMAT, check_format
from qiskit_learnobs.experiments.paper.recordings import Floats, read_spectrograms
from qiskit_learnobs.experiments.paper.results import History, paper_observables
from qiskit_learnobs.files import PathLike, write_atomically
from qiskit_learnobs.limits import MAX_MODEL_BYTES, MAX_SPEAKERS
from qiskit_learnobs.torch import QNNLayer

VARIANTS = ("z", "shared", "separate", "scaled-z", "classical", "tuned", "tuned-classical")
AMPLITUDES = ("log", "raw")
TUNED_EPOCHS = 9
CHANNELS = (1, 4, 8, 24)
HEIGHT, WIDTH = 33, 16  # of the last feature maps: frequencies and times
QUBITS, LAYERS = 10, 2
KIND = "qiskit-learnobs speaker model"

_DAMAGE = (
    BadZipFile,
    EOFError,
    KeyError,
    MemoryError,
    RuntimeError,
    TokenError,
    ValueError,
    zlib.error,
)


class Header(BaseModel):
    """What a model file holds besides its arrays. A checkpoint names its ``run``."""

    kind: str = KIND
    format: int = FORMAT
    speakers: tuple[str, ...]
    variant: str
    amplitudes: str
    run: str | None = None
    history: History = []


@dataclass(frozen=True)
class Recipe:
    """One of `VARIANTS`, with the paper's variants reading "log" or "raw" ``amplitudes``."""

    variant: str
    amplitudes: str = "log"

    def __post_init__(self) -> None:
        check_choice("variant", self.variant, VARIANTS)
        check_choice("amplitudes", self.amplitudes, AMPLITUDES)

    @property
    def tuned(self) -> bool:
        return self.variant.startswith("tuned")

    @property
    def quantum(self) -> bool:
        return not self.variant.endswith("classical")

    @property
    def batch_size(self) -> int:
        return 16 if self.tuned else 32

    def epochs(self, asked: int) -> int:
        return min(asked, TUNED_EPOCHS) if self.tuned else asked

    def features(self, spectrograms: Floats) -> Floats:
        """What the network reads. Our recipe's do not depend on a recording's loudness."""
        if not self.tuned:
            return spectrograms if self.amplitudes == "raw" else np.log1p(10 * spectrograms)
        features = np.empty_like(spectrograms)
        for row, magnitudes in enumerate(spectrograms):
            logs = np.log(magnitudes / max(magnitudes.mean(), 1e-30) + 0.01)
            features[row] = (logs - logs.mean()) / max(logs.std(), 1e-6)
        return features

    def observables(self, qubits: int, speakers: int) -> tuple[Observables, Floats | None]:
        """The family, and the parameters it starts from unless those are random."""
        if not self.tuned:
            return paper_observables(self.variant, qubits, speakers)
        singles = ["I" * (qubits - q - 1) + p + "I" * q for p in "XZ" for q in range(qubits)]
        return Observables.from_paulis(["I" * qubits, *singles], speakers), None

    def rates(self, progress: float) -> tuple[float, float]:
        """The learning rates of the body and of the head, ``progress`` of the way through."""
        if not self.tuned:
            return 1e-3, 1e-3 if self.variant == "shared" else 0.1
        rising, falling = progress / 0.15, (1 + cos(pi * (progress - 0.15) / 0.85)) / 2
        level = rising if rising < 1 else falling
        return 6e-3 * level, 3e-2 * level


class SpeakerNetwork(nn.Module):
    """From `Recipe.features` (rows, 257, 128) to a logit for each speaker.

    Args:
        speakers: Their names. Above ten, the circuit has a qubit for each.
        seed: Of the initial parameters. Variants with one seed share all but their observables'.
        where: ``backend``, ``shots`` and ``max_qpu_seconds``, for the `QNN`.
    """

    def __init__(
        self, speakers: Sequence[str], recipe: Recipe, seed: int = 0, **where: Any
    ) -> None:
        super().__init__()
        self.speakers, self.recipe = tuple(speakers), recipe
        width = max(QUBITS, check_count("The number of speakers", len(speakers), 2, MAX_SPEAKERS))
        self.qnn: QNN | None = None
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.convolutions = nn.ModuleList(
                nn.Conv2d(ins, outs, 3, stride=2, padding=1) for ins, outs in pairwise(CHANNELS)
            ).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.linear = nn.Linear(CHANNELS[-1] * HEIGHT * (1 if recipe.tuned else WIDTH), width)
            self.norm = (
                nn.BatchNorm1d(width, affine=False, momentum=0.3) if recipe.tuned else nn.Identity()
            )
            self.head: nn.Module
            if recipe.quantum:
                family, start = recipe.observables(width, len(speakers))
                self.qnn = QNN(layered_circuit(width, LAYERS), family, seed=seed, **where)
                weights = torch.randn(self.qnn.num_weights) * (0.3 if recipe.tuned else 1)
                self.head = QNNLayer(self.qnn, weights, start)
            else:
                self.head = nn.Linear(width, len(speakers))

    @property
    def usage(self) -> Usage:
        return self.qnn.usage if self.qnn else Usage()

    def encode(self, features: Tensor) -> Tensor:
        """A number for each qubit, shaped (rows, qubits)."""
        maps = features.unsqueeze(1)
        for convolution in self.convolutions:
            maps = convolution(maps).relu_()
        maps = maps.permute(0, 2, 3, 1)  # their order in memory, so flattening copies nothing
        return self.linear((maps.mean(dim=2) if self.recipe.tuned else maps).flatten(1))

    @torch.no_grad()
    def encode_all(self, features: Floats) -> Tensor:
        """`encode` for any number of rows."""
        parts = torch.from_numpy(features).split(self.recipe.batch_size)
        return torch.cat([self.encode(part) for part in parts])

    def angles(self, encoded: Tensor) -> Tensor:
        """The circuit's inputs."""
        # Unscaled, RMSProp's first steps on 12,672 weights turn each angle by many periods.
        return self.norm(encoded) * (0.5 if self.recipe.tuned else 0.1)

    def forward(self, features: Tensor) -> Tensor:
        return self.head(self.angles(self.encode(features)))

    @torch.no_grad()
    def logits(self, features: Floats) -> Array:
        """The outputs for any number of rows, in evaluation mode, from one call of the backend."""
        self.eval()
        return self.head(self.angles(self.encode_all(features))).double().numpy()

    def identify(self, recordings: Sequence[PathLike]) -> list[tuple[str, float]]:
        """For each audio file, the likeliest of the known speakers and its softmax probability."""
        check_count("The number of recordings", len(recordings))
        chances = softmax(self.logits(self.recipe.features(read_spectrograms(recordings))), axis=1)
        return [(self.speakers[row.argmax()], float(row.max())) for row in chances]

    def save(
        self,
        path: PathLike,
        run: str | None = None,
        history: History | None = None,
        arrays: Mapping[str, AnyArray] | None = None,
    ) -> None:
        """Write the model, with whatever else a checkpoint needs. `load_network` reads it."""
        own = {f"network.{name}": value.numpy() for name, value in self.state_dict().items()}
        header = Header(speakers=self.speakers, **vars(self.recipe), run=run, history=history or [])
        write_archive(path, header.model_dump(), {**own, **(arrays or {})})

    def restore(self, arrays: Mapping[str, AnyArray]) -> None:
        """Take the parameters from the arrays of a saved model."""
        self.load_state_dict(
            {
                name: stored_like(value, arrays, f"network.{name}")
                for name, value in self.state_dict().items()
            }
        )

    def close(self) -> None:
        """Close any session that the circuit's backend opened."""
        if self.qnn:
            self.qnn.close()


def load_network(path: PathLike, **where: Any) -> SpeakerNetwork:
    """A saved model or checkpoint. It runs on the simulator unless ``where`` names a backend.

    ``where`` takes ``backend``, ``shots``, ``max_qpu_seconds`` and ``seed``.
    """
    header, arrays = read_archive(path)
    try:
        speakers, recipe = header.speakers, Recipe(header.variant, header.amplitudes)
        SpeakerNetwork(speakers, recipe).restore(arrays)  # before any backend is opened
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    network = SpeakerNetwork(speakers, recipe, **where)
    network.restore(arrays)
    return network.eval()


def stored_like(model: Tensor, arrays: Mapping[str, AnyArray], name: str) -> Tensor:
    """``arrays[name]``, with the shape, dtype and memory layout of ``model``."""
    if name not in arrays or arrays[name].shape != model.shape:
        raise ValueError(f"{name} must be an array shaped {tuple(model.shape)}.")
    return torch.empty_like(model).copy_(torch.from_numpy(arrays[name].astype(np.float64)))


def write_archive(path: PathLike, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write named arrays and a JSON header as one npz file, whole or not at all."""
    text = json.dumps(header)
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, header=np.frombuffer(text.encode(), np.uint8), **arrays)
    write_atomically(path, content.getvalue())


def read_archive(path: PathLike) -> tuple[Header, dict[str, AnyArray]]:
    """The header and the arrays, which are finite numbers."""
    with Path(path).open("rb") as stream:
        try:
            with ZipFile(stream) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_MODEL_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_MODEL_BYTES // 2**20} MiB")
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        io.BytesIO(archive.read(name)), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
            header = json.loads(arrays.pop("header").tobytes())
        except _DAMAGE as error:
            raise ValueError(f"{path} is not a speaker model, or is damaged: {error}") from None
    check_format(path, header, "a speaker model")
    if header.get("kind") != KIND:
        raise ValueError(f"{path} is not a speaker model.")
    for name, array in arrays.items():
        if array.dtype.kind not in "if" or not np.isfinite(array).all():
            raise ValueError(f"{path} is damaged: {name} must hold finite numbers.")
    try:
        return Header.model_validate(header), arrays
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{path} is damaged: {problem['loc'][0]}: {problem['msg']}.") from None

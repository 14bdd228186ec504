"""From a finished job to answers, given only its record and its requests."""

import json
import zlib
from base64 import b64decode
from collections.abc import Sequence
from typing import Any

import numpy as np
from qiskit.primitives import BitArray

from qiskit_learnobs.arrays import Array, Codes, Indices, Mask
from qiskit_learnobs.backends.base import PauliPub, PauliPubResult
from qiskit_learnobs.backends.ibm.mitigation import Mitigation
from qiskit_learnobs.backends.primitives import REGISTER
from qiskit_learnobs.backends.sampler_estimator import pack_samples
from qiskit_learnobs.backends.store import Record
from qiskit_learnobs.backends.tiled_sampler import get_clbit_indices, merge_tiles
from qiskit_learnobs.measurement.packed_bits import pack_bits
from qiskit_learnobs.observables import Paulis


class Undecoded:
    """As a job's ``decoder``, it gives the text that IBM sent."""

    @staticmethod
    def is_applicable(text: str) -> bool:
        return False


def download_result(job: Any, record: Record) -> Any:
    """The Sampler's result. A job from a journal of format 1 was an Estimator's, and gives text."""
    return job.result() if "qubits" in record.remote else job.result(decoder=Undecoded)


def decode_result(
    result: Any, requests: Sequence[PauliPub], record: Record
) -> list[PauliPubResult]:
    """An answer for each request, and after them all the bits behind any that were corrected."""
    if isinstance(result, str):
        return _answers(requests, *_of_an_estimator(json.loads(result), requests))
    layouts = [np.array(each) for each in record.remote["qubits"]]
    tiles_by_pub = [layouts[index] for index in record.remote["layouts"]]
    arrays = [pub.data[REGISTER] for pub in result]
    return _answers(requests, Mitigation(**record.remote["mitigation"]), tiles_by_pub, arrays)


def pieces_of_an_estimator(text: str) -> list[tuple[PauliPub, PauliPubResult]]:
    """The raw bits of a job from a journal of format 1, in the settings that the job names.

    Pubs of one length are taken for the same rows, as they are in a job without shifted circuits.
    """
    document = json.loads(text)
    notes = document["passthrough_data"]
    tile = notes["post_processor"]["circuits_metadata"][0]["qubits"][0]
    pubs = [pub for pub in notes["qiskit_mitigation"] if "param_shape" in pub]
    settings = [Paulis.from_labels(pub["observables"]).codes[:, tile] for pub in pubs]
    lengths = [pub["param_shape"][0] for pub in pubs]
    is_grid = len(set(lengths)) == 1 and len(np.unique(settings, axis=0)) == len(pubs)
    starts = np.cumsum([0, *lengths]) * (not is_grid)
    requests = [
        PauliPub(Paulis(setting), np.empty((length, 0)), start + np.arange(length))
        for setting, length, start in zip(settings, lengths, starts, strict=False)
    ]
    mitigation, tiles_by_pub, arrays = _of_an_estimator(document, requests)
    plain = arrays[:: len(mitigation.factors)]
    return list(zip(requests, _answers(requests, Mitigation(), tiles_by_pub, plain), strict=True))


def _answers(
    requests: Sequence[PauliPub],
    mitigation: Mitigation,
    tiles_by_pub: Sequence[Indices],
    arrays: Sequence[BitArray],
) -> list[PauliPubResult]:
    count = len(mitigation.factors)
    runs = [
        [
            _decode_register(array, qubits, request.basis)
            for array in arrays[index * count : (index + 1) * count]
        ]
        for index, (request, qubits) in enumerate(zip(requests, tiles_by_pub, strict=True))
    ]
    raw = [run for each in runs for run in each]
    if not mitigation:
        return raw
    used = list_used_qubits(tiles_by_pub)
    flips: Array = np.zeros(used[-1] + 1)
    if mitigation.readout:
        outcomes = arrays[-1].to_bool_array("little")
        flips[used] = outcomes.mean(axis=0)
        raw.append(PauliPubResult(None, pack_bits(outcomes.T[None]), len(outcomes)))
    corrected = [
        PauliPubResult(mitigation.table(request.paulis, own, flips[qubits]), None, own[0].shots)
        for request, own, qubits in zip(requests, runs, tiles_by_pub, strict=True)
    ]
    return corrected + raw


def _decode_register(array: BitArray, qubits: Indices, basis: Codes) -> PauliPubResult:
    """Return all samples of one pub, given each tile's physical qubits, shaped (tiles, qubits)."""
    measured = np.flatnonzero(basis)
    samples = merge_tiles(array, get_clbit_indices(qubits[:, measured]))
    bits = pack_samples(BitArray(samples, len(measured)), measured, len(basis))
    return PauliPubResult(None, bits, samples.shape[1])


def list_used_qubits(tiles_by_pub: Sequence[Indices]) -> list[int]:
    """Those whose readout is calibrated, in rising order."""
    return np.unique(np.concatenate([each.ravel() for each in tiles_by_pub])).tolist()


def _of_an_estimator(
    document: dict[str, Any], requests: Sequence[PauliPub]
) -> tuple[Mitigation, list[Indices], list[BitArray]]:
    """What a Sampler would have given. An Estimator's job measured the whole chip."""
    notes = document["passthrough_data"]["post_processor"]
    mitigation = Mitigation.from_options(notes["options"]["resilience"])
    qubits = np.array(notes["circuits_metadata"][0]["qubits"])
    measured = [np.sort(qubits[:, each.basis > 0], axis=None) for each in requests]
    columns = [each for each in measured for _ in mitigation.factors] + [list_used_qubits([qubits])]
    arrays = []
    for item, chosen in zip(document["data"], columns, strict=False):
        tensors = {
            name: _tensor(value) for name, value in item["results"].items() if "_meas" in name
        }
        bits = (tensors["_meas"] ^ tensors.get("measurement_flips._meas", False))[..., chosen]
        by_row = np.moveaxis(bits, 0, -3)  # the twirls join the shots
        joined = by_row.reshape(*by_row.shape[:-3], -1, len(chosen))
        arrays.append(BitArray.from_bool_array(joined, order="little"))
    return mitigation, [qubits] * len(requests), arrays


def _tensor(value: dict[str, Any]) -> Mask:
    packed = np.frombuffer(zlib.decompress(b64decode(value["data"])), np.uint8)
    bits = np.unpackbits(packed, count=int(np.prod(value["shape"])), bitorder="little")
    return bits.reshape(value["shape"]).view(bool)

"""The `Measurements` file format: an uncompressed zip of a JSON header and NumPy arrays."""

import io
import math
import zipfile
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy
from pydantic import BaseModel, ConfigDict, ValidationError

from qiskit_learnobs.arrays import AnyArray
from qiskit_learnobs.files import PathLike, write_atomically
from qiskit_learnobs.limits import MAX_MEASUREMENT_BYTES, MAX_MODEL_BYTES
from qiskit_learnobs.measurement.usage import Usage

FORMAT, VERSION = "qiskit-learnobs measurements", 1
_HEADER_NAME = "header.json"
_DTYPES = {"paulis": "|u1", "samples": "<i8", "bits": "<u8", "bases": "<u8", "values": "<f8"}


class Job(BaseModel):
    """The provenance of measurements: one job on one device.

    Attributes:
        id: The provider's job ID.
        device: The name of the device.
        qubits: The physical qubits, as one tuple per copy of the circuit on the device.
        qpu_seconds: The billed QPU time, or None until it is known.
        submitted, finished: The submission and completion times.
        calibration: The time of the device's last calibration before the job.
        versions: The versions of the packages that submitted the job.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    device: str
    qubits: tuple[tuple[int, ...], ...] = ()
    qpu_seconds: float | None = None
    submitted: datetime | None = None
    finished: datetime | None = None
    calibration: datetime | None = None
    versions: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash((self.id, self.device))


class _FormatVersion(BaseModel):
    format: str = ""
    version: int = 0


class Header(_FormatVersion):
    """The metadata stored with the arrays."""

    model_config = ConfigDict(extra="forbid")

    real: bool
    jobs: tuple[Job, ...]
    usage: Usage


def write_archive(path: PathLike, header: Header, arrays: Mapping[str, AnyArray]) -> None:
    """Write an archive atomically. Equal content gives identical bytes.

    Args:
        path: The output file.
        header: The metadata. This function sets its format and version.
        arrays: The arrays by member name, without the ``.npy`` suffix.
    """
    versioned = header.model_copy(update={"format": FORMAT, "version": VERSION})
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER_NAME), versioned.model_dump_json())
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(array, _DTYPES[name]), (1, 0), False)
    _check_size(path, content.tell())
    write_atomically(path, content.getvalue())


def read_archive(path: PathLike) -> tuple[Header, dict[str, AnyArray]]:
    """Read the header and the arrays, with memory use bounded by the file size.

    Args:
        path: A file written by `write_archive`.

    Raises:
        ValueError: The file is damaged, too large, or in another or a newer format.
    """
    size = Path(path).stat().st_size
    _check_size(path, size)
    with Path(path).open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                header = _read_header(archive, size)
                names = [name for name in archive.namelist() if name != _HEADER_NAME]
                return header, {name[:-4]: _read_array(archive, name) for name in names}
        except ValidationError as error:
            first_error = error.errors()[0]
            cause = f"its header is damaged at {list(first_error['loc'])}: {first_error['msg']}"
        except ValueError as error:
            cause = str(error)
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError) as error:
            cause = f"it is damaged, truncated or in another format ({error})"
    raise ValueError(f"Cannot load {path} as Measurements: {cause}.")


def _check_size(path: PathLike, size: int) -> None:
    if size > MAX_MEASUREMENT_BYTES + MAX_MODEL_BYTES:
        raise ValueError(
            f"{path} is too large: {size / 2**30:,.1f} GiB, where the limit for Measurements is "
            f"{MAX_MEASUREMENT_BYTES // 2**30} GiB."
        )


def _read_header(archive: zipfile.ZipFile, size: int) -> Header:
    members = archive.infolist()
    if _HEADER_NAME not in archive.namelist():
        raise ValueError(f"it has no {_HEADER_NAME}, so it is damaged or in another format")
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is damaged or compressed; compressed members have no size bound")
    if sum(member.file_size for member in members) > size:
        raise ValueError(f"it is damaged: its members declare more than its {size:,} bytes")
    if archive.getinfo(_HEADER_NAME).file_size > MAX_MODEL_BYTES:
        raise ValueError(f"its header is larger than the limit of {MAX_MODEL_BYTES // 2**20} MiB")
    content = archive.read(_HEADER_NAME)
    declared = _FormatVersion.model_validate_json(content)
    if declared.format != FORMAT or declared.version < 1:
        raise ValueError(f"its header does not name a version of the format {FORMAT!r}")
    if declared.version > VERSION:
        raise ValueError(
            f"it has format version {declared.version}, which is newer than the version {VERSION} "
            "that this release reads. Upgrade qiskit-learnobs"
        )
    return Header.model_validate_json(content)


def _read_array(archive: zipfile.ZipFile, name: str) -> AnyArray:
    if not name.endswith(".npy") or name[:-4] not in _DTYPES:
        raise ValueError(f"it is damaged: {name[:40]!r} is not a member of this format")
    content = archive.read(name)  # verifies the CRC
    stream = io.BytesIO(content)
    try:
        npy.read_magic(stream)
        shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
    except ValueError, TokenError:
        raise ValueError(f"it is damaged: {name} is not a NumPy array") from None
    if fortran_order or dtype != _DTYPES[name[:-4]]:
        raise ValueError(f"it is damaged: {name} must hold {_DTYPES[name[:-4]]} in C order")
    # An empty array matches its byte count whatever the length of its other axes.
    is_oversized = math.prod(max(length, 1) for length in shape) > max(len(content), 2**24)
    if is_oversized or math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise ValueError(f"it is damaged: the size of {name} does not match its shape {shape}")
    return np.frombuffer(content, dtype, offset=stream.tell()).reshape(shape)

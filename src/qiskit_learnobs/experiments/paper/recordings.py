"""From a folder of recordings to who says what, and to the paper's (257, 128) spectrograms."""

import csv
import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.fft import rfft

from qiskit_learnobs.arrays import Indices, Mask
from qiskit_learnobs.errors import check_count, require_extra, unknown
from qiskit_learnobs.files import PathLike
from qiskit_learnobs.limits import MAX_RECORDINGS, MAX_SPEAKER_INFO_BYTES, MAX_SPEAKERS
from qiskit_learnobs.progress import notify, progress_bar

Floats = NDArray[np.float32]

RATE = 16_000
WINDOW = 512
HOP = 160
BINS, FRAMES = WINDOW // 2 + 1, 128
SAMPLES = WINDOW + (FRAMES - 1) * HOP
SECONDS_READ = 30
LOWEST_RATE = 4_000

SUFFIXES = (".flac", ".wav", ".aiff", ".aif", ".ogg", ".opus", ".mp3")
AUDIO_FOLDERS = (
    "wav48_silence_trimmed",
    "wav48",
    "clean_trainset_28spk_wav",
    "clean_trainset_56spk_wav",
)
PAPER_SPEAKERS = 10
HELD_OUT = 0.15

_HANN = np.hanning(WINDOW + 1)[:-1].astype(np.float32)
_MICROPHONE = re.compile(r"_mic(\d+)$", re.IGNORECASE)
_GENDERS = {"f": "F", "female": "F", "m": "M", "male": "M"}
_ADVICE = "Mend the file, or name the speakers with --speakers."
_NO_GENDER = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null")


@dataclass(frozen=True)
class Corpus:
    """Recordings, each with the index of its speaker.

    Attributes:
        digest: Of the speakers' names and the recordings' bytes, wherever the folder lies.
    """

    speakers: tuple[str, ...]
    files: tuple[Path, ...]
    labels: Indices
    digest: str


def find_corpus(
    folder: PathLike, speakers: Sequence[str] = (), speaker_info: PathLike | None = None
) -> Corpus:
    """The recordings of ``speakers`` in a folder per speaker, VCTK 0.80 or 0.92, or VoiceBank.

    With no names, it takes all speakers, or ten of more: five female and five male where
    ``speaker_info`` (by default a speaker-info.txt beside the audio) gives genders.
    """
    if not Path(folder).is_dir():
        raise ValueError(f"{folder} is not a folder. If it is an archive, unpack it first.")
    root = _audio_root(Path(folder).absolute())
    found = _one_copy_each(_by_speaker(root))
    if len(found) < 2:
        raise ValueError(
            f"{folder} must hold recordings of 2 speakers or more, got {len(found)}. Give each "
            f"speaker a folder, or name the files SPEAKER_NUMBER.wav ({', '.join(SUFFIXES)})."
        )
    chosen = _named(found, speakers) if speakers else _choose(sorted(found), root, speaker_info)
    check_count("The number of speakers", len(chosen), 2, MAX_SPEAKERS)
    check_count(
        "The number of recordings", sum(len(found[name]) for name in chosen), most=MAX_RECORDINGS
    )
    kept = [_distinct(name, found[name]) for name in chosen]
    content = repr([(name, list(own)) for name, own in zip(chosen, kept, strict=True)])
    return Corpus(
        tuple(chosen),
        tuple(path for own in kept for path in own.values()),
        np.repeat(np.arange(len(chosen)), [len(own) for own in kept]),
        hashlib.sha256(content.encode()).hexdigest(),
    )


def hold_out(labels: Indices, seed: int) -> Mask:
    """A seeded 15% of each speaker's recordings, and at least one of them."""
    rng = np.random.default_rng(seed)
    held = np.zeros(len(labels), dtype=bool)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        held[rng.permutation(rows)[: max(1, round(HELD_OUT * len(rows)))]] = True
    return held


def read_audio(path: PathLike) -> Floats:
    """The first 30 seconds of a recording, as one channel at 16 kHz."""
    soundfile, soxr = require_extra("soundfile", "speech"), require_extra("soxr", "speech")
    try:
        with Path(path).open("rb") as stream, soundfile.SoundFile(stream) as file:
            rate = file.samplerate
            channels = file.read(SECONDS_READ * rate, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a headerless .raw file
        reason = getattr(error, "error_string", error)
        raise ValueError(f"Cannot read {path} as audio: {reason}") from None
    if rate < LOWEST_RATE:
        raise ValueError(f"{path} must be sampled at {LOWEST_RATE} Hz or more, got {rate} Hz.")
    wave = channels.mean(axis=1)
    if not np.isfinite(wave).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite.")
    if not wave.any():
        raise ValueError(f"{path} is empty or silent.")
    return wave if rate == RATE else soxr.resample(wave, rate, RATE)


def spectrogram(wave: Floats) -> Floats:
    """STFT magnitudes of the loudest 1.3 s, shaped (257 frequencies, 128 frames).

    A VCTK recording may start with seconds of room noise. A shorter clip is padded with zeros.
    """
    wave = np.pad(wave, (0, max(SAMPLES - len(wave), 0)))
    energy = np.cumsum(np.square(np.pad(wave, (1, 0)), dtype=np.float64))
    start = HOP * int(np.argmax(energy[SAMPLES::HOP] - energy[:-SAMPLES:HOP]))
    frames = sliding_window_view(wave[start : start + SAMPLES], WINDOW)[::HOP]
    return np.abs(rfft(frames * _HANN)).T


def read_spectrograms(paths: Sequence[PathLike]) -> Floats:
    """The spectrograms of recordings, shaped (recordings, 257, 128)."""
    stack = np.empty((len(paths), BINS, FRAMES), np.float32)
    with progress_bar("Reading audio", len(paths)) as bar:
        for row, path in enumerate(paths):
            stack[row] = spectrogram(read_audio(path))
            bar.update()
    return stack


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_audio(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_hidden(path.name))


def _audio_root(folder: Path) -> Path:
    """A known corpus's own audio folder; VoiceBank's noisy copies lie beside it."""
    for name in AUDIO_FOLDERS:
        for pattern in (f"{name}/{name}", name, f"*/{name}/{name}", f"*/{name}"):
            for path in sorted(folder.glob(pattern)):
                if path.is_dir() and not _is_hidden(path.relative_to(folder).parts[0]):
                    return path
    return folder


def _by_speaker(root: Path) -> dict[str, list[Path]]:
    entries = _entries(root)
    loose = [path for path in entries if _is_audio(path)]
    folders = {path.name: files for path in entries if path.is_dir() and (files := _under(path))}
    if len(folders) == 1 and not loose:  # an archive unpacked into a folder of its own
        return _by_speaker(root / next(iter(folders))) or folders
    if len(loose) <= sum(map(len, folders.values())):
        if loose:
            notify(f"Left out {len(loose)} recordings in no speaker's folder, such as {loose[0]}.")
        return folders
    if folders:
        notify(f"Read the recordings in {root}, and left out its folders: {', '.join(folders)}.")
    flat = defaultdict(list)
    for path in loose:
        speaker, mark, _ = path.stem.partition("_")
        if not (speaker and mark):
            raise ValueError(
                f"Cannot tell who speaks in {path}. Give each speaker a folder, or name the "
                "files SPEAKER_NUMBER.wav."
            )
        flat[speaker].append(path)
    return flat


def _under(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if _is_audio(path) and not any(map(_is_hidden, path.relative_to(folder).parts))
    )


def _one_copy_each(found: dict[str, list[Path]]) -> dict[str, list[Path]]:
    """One microphone and one file format: a second copy of a sentence would leak into the test."""
    marks = {path: _MICROPHONE.search(path.stem) for files in found.values() for path in files}
    first = min((int(mark[1]) for mark in marks.values() if mark), default=0)
    kept: dict[str, dict[Path, Path]] = defaultdict(dict)
    for speaker, files in found.items():
        for path in sorted(files, key=lambda path: SUFFIXES.index(path.suffix.lower())):
            if (mark := marks[path]) is None or int(mark[1]) == first:
                kept[speaker].setdefault(path.parent / _MICROPHONE.sub("", path.stem), path)
    return {speaker: sorted(own.values()) for speaker, own in kept.items()}


def _distinct(speaker: str, files: Sequence[Path]) -> dict[str, Path]:
    """The files by the digest of their bytes, without repeats."""
    kept: dict[str, Path] = {}
    for path in files:
        with path.open("rb") as file:
            first = kept.setdefault(hashlib.file_digest(file, "sha256").hexdigest(), path)
        if first != path:
            notify(f"Left out {path}: it is a copy of {first.name}.")
    if len(kept) < 2:
        raise ValueError(
            f"Speaker {speaker!r} needs 2 different recordings or more, one to train on and one "
            f"to test, got only {files[0]}."
        )
    return kept


def _named(found: dict[str, list[Path]], speakers: Sequence[str]) -> list[str]:
    names = {speaker_key(name): name for name in found}
    for name in speakers:
        if name not in found and speaker_key(name) not in names:
            raise unknown("speaker", name, sorted(found))
    return sorted({name if name in found else names[speaker_key(name)] for name in speakers})


def _choose(names: list[str], root: Path, speaker_info: PathLike | None) -> list[str]:
    if len(names) <= PAPER_SPEAKERS:
        return names
    beside = (place / "speaker-info.txt" for place in (root, *root.parents[:2]))
    info = speaker_info or next((path for path in beside if path.is_file()), None)
    genders = read_genders(info, names) if info else {}
    half = PAPER_SPEAKERS // 2
    balanced = [
        name for gender in "FM" for name in [n for n in names if genders.get(n) == gender][:half]
    ]
    rest = sorted(set(names) - set(balanced), key=lambda name: (name not in genders, name))
    chosen = sorted([*balanced, *rest][:PAPER_SPEAKERS])
    if len(balanced) < PAPER_SPEAKERS:
        notify(
            f"Five female and five male are not known among the {len(names)} speakers, so these "
            f"were taken: {', '.join(chosen)}. Choose with --speakers or --speaker-info."
        )
    return chosen


def speaker_key(name: str) -> str:
    """What ``p225``, ``P225`` and ``225`` have in common: VCTK 0.80's table drops the p."""
    return re.sub(r"^p?0*(\d+)(\.0+)?$", r"\1", name.strip().casefold())


def read_genders(path: PathLike, speakers: Collection[str]) -> dict[str, str]:
    """The gender, "F" or "M", of each of ``speakers`` that the columns ID and GENDER give."""
    if Path(path).stat().st_size > MAX_SPEAKER_INFO_BYTES:
        raise ValueError(f"{path} is larger than the limit of 1 MiB for a table of speakers.")
    lines = Path(path).read_text(encoding="utf-8-sig", errors="replace").split("\n")
    names = {speaker_key(name): name for name in speakers}
    genders: dict[str, str] = {}
    try:
        rows = _id_and_gender(lines)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}. {_ADVICE}") from None
    for line, identifier, cell in rows:
        name = names.get(speaker_key(identifier))
        if name is None or cell.casefold() in _NO_GENDER:
            continue
        gender = _GENDERS.get(cell.casefold())
        if gender is None:
            raise ValueError(f"{path}, line {line}: GENDER must be F or M, got {cell!r}. {_ADVICE}")
        if genders.setdefault(name, gender) != gender:
            raise ValueError(f"{path}, line {line}: {name} is listed as both F and M. {_ADVICE}")
    return genders


def _id_and_gender(lines: Sequence[str]) -> list[tuple[int, str, str]]:
    """Line number, ID and GENDER of each row. VCTK's rows are ragged: regions hold spaces."""
    for start, line in enumerate(lines):
        for separator in "\t;|, " if "gender" in line.casefold() else ():
            header = [cell.casefold() for cell in _cells(line, separator)]
            if "id" in header and "gender" in header:
                who, what = header.index("id"), header.index("gender")
                rows = enumerate((_cells(row, separator) for row in lines[start + 1 :]), start + 2)
                return [(n, row[who], row[what]) for n, row in rows if len(row) > max(who, what)]
    raise ValueError("no line of UTF-8 text names the columns ID and GENDER")


def _cells(line: str, separator: str) -> list[str]:
    """The separator " " stands for any run of white space."""
    text = " ".join(line.split()) if separator == " " else line
    row: list[str] = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in row]

import shutil

import numpy as np
import pytest

from qiskit_learnobs.experiments.paper.recordings import (
    find_corpus,
    hold_out,
    read_genders,
    read_spectrograms,
)

GENDERS = dict(zip([f"p{n}" for n in range(281, 294)], "FFFFFFMFMMMMM", strict=True))
BALANCED = tuple(f"p{n}" for n in (281, 282, 283, 284, 285, 287, 289, 290, 291, 292))


def put(folder, names):
    """Finding a corpus decodes nothing, so a file's own name does for its sound."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name.rpartition("/")[2])


def info(genders, drop=""):
    rows = [f"{name.removeprefix(drop)}  23  {g}    English  SW  England" for name, g in genders]
    return "\n".join(["ID  AGE  GENDER  ACCENTS  REGION  ", *rows])


@pytest.mark.parametrize("given", ["", "VCTK-Corpus", "VCTK-Corpus/wav48"])
def test_vctk_080(tmp_path, given):
    root = tmp_path / "VCTK-Corpus"
    put(root, [f"wav48/{s}/{s}_00{n}.wav" for s in ["p280", *GENDERS] for n in (1, 2)])
    put(root, ["wav48/p281/p281_003.raw", "txt/p281/p281_001.txt"])
    (root / "speaker-info.txt").write_text(info(GENDERS.items(), drop="p"))
    corpus = find_corpus(tmp_path / given)
    assert corpus.speakers == BALANCED
    assert [path.parent.name for path in corpus.files] == [BALANCED[k] for k in corpus.labels]
    assert len(corpus.files) == 20
    assert find_corpus(tmp_path / given, ["293", "p280"]).speakers == ("p280", "p293")


def test_vctk_092_uses_one_microphone(tmp_path):
    genders = {name: g for name, g in GENDERS.items() if name not in ("p292", "p293")} | {"s5": "M"}
    names = [f"{s}/{s}_00{n}_mic{m}.flac" for s in genders for n in (1, 2) for m in (1, 2)]
    kept = [name for name in names if not (name.startswith("p282") and "mic2" in name)]
    put(tmp_path / "wav48_silence_trimmed", [*kept, "p281/p281_009_mic2.flac", "log.txt"])
    (tmp_path / "speaker-info.txt").write_text(info(genders.items()))
    corpus = find_corpus(tmp_path)
    assert corpus.speakers == (*BALANCED[:-1], "s5")
    assert len(corpus.files) == 20
    assert all(path.stem.endswith("mic1") for path in corpus.files)


@pytest.mark.parametrize("given", ["", "clean_trainset_28spk_wav"])
def test_voicebank_takes_the_clean_training_set(tmp_path, given, caplog):
    for part in ("clean_trainset_28spk_wav", "noisy_trainset_28spk_wav", "clean_testset_wav"):
        put(tmp_path / part, [f"{s}_00{n}.wav" for s in GENDERS for n in (1, 2)])
    corpus = find_corpus(tmp_path / given)
    assert corpus.speakers == tuple(GENDERS)[:10]
    assert {path.parent.name for path in corpus.files} == {"clean_trainset_28spk_wav"}
    assert "--speaker-info" in caplog.text
    (tmp_path / "who.txt").write_text(info(GENDERS.items()))
    assert find_corpus(tmp_path / given, speaker_info=tmp_path / "who.txt").speakers == BALANCED


def test_clutter_and_copies_change_nothing(tmp_path):
    plain = ["ann/1.flac", "ann/2.WAV", "bob/day/1.wav", "bob/day/2.wav"]
    put(tmp_path / "plain", plain)
    clutter = ["ann/._1.flac", "ann/1.wav", "ann/notes.txt", "__MACOSX/ann/1.wav", "hello.wav"]
    put(tmp_path / "messy" / "unzipped", [*plain, *clutter, ".cache/3.wav", "plots/a.png"])
    shutil.copy(tmp_path / "plain/ann/2.WAV", tmp_path / "messy/unzipped/ann/copy of 2.wav")
    first, second = find_corpus(tmp_path / "plain"), find_corpus(tmp_path / "messy")
    assert second.speakers == ("ann", "bob")
    assert second.labels.tolist() == [0, 0, 1, 1]
    assert second.digest == first.digest
    (tmp_path / "plain/ann/2.WAV").write_text("said again")
    assert find_corpus(tmp_path / "plain").digest != first.digest


@pytest.mark.parametrize(
    ("names", "speakers", "message"),
    [
        ([], [], "2 speakers or more, got 0"),
        (["ann/1.wav", "ann/2.wav"], [], "Cannot tell who speaks"),
        (["ann_1.wav", "ann_2.wav"], [], "2 speakers or more, got 1"),
        (["ann/1.wav", "ann/2.wav", "bob/1.wav"], [], "'bob' needs 2 different recordings"),
        (["ann/1.wav", "bob/1.wav"], ["ann", "bobb"], "Did you mean 'bob'"),
        (["ann/1.wav", "bob/1.wav"], ["ann", "ANN"], "at least 2, got 1"),
        ([f"s{n}/1.wav" for n in range(17)], [f"s{n}" for n in range(17)], "limited to 16"),
    ],
)
def test_refusals(tmp_path, names, speakers, message):
    put(tmp_path, names)
    with pytest.raises(ValueError, match=message):
        find_corpus(tmp_path, speakers)


@pytest.mark.parametrize(
    "text",
    [
        "ID  AGE  GENDER  ACCENTS\n225  23  F    English  SW  England\n226  22  M  Irish",
        "\ufeffID\tAGE\tGENDER\r\np225\t23\tF\r\n\r\np226\t\tM\r\n",
        'Speakers by gender\n\n"gender";"id"\n"female";"225"\n"Male";"226"\nTotal;2\n',
        'id,name,gender\nP225,"Smith, Ann",f\n226.0,Bob,m\n227,Cy,NA\n999,Di,x\n',
    ],
)
def test_speaker_info_as_people_save_it(tmp_path, text):
    (tmp_path / "info.txt").write_bytes(text.encode())
    genders = read_genders(tmp_path / "info.txt", ["p225", "p226", "p227"])
    assert genders == {"p225": "F", "p226": "M"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"ID AGE GENDER\n225 F English", "line 2: GENDER must be F or M, got 'English'"),
        (b"ID GENDER\n225 F\n225 M", "line 3: p225 is listed as both"),
        (b"225 23 F", "names the columns ID and GENDER"),
        ("ID GENDER\n225 F".encode("utf-16"), "UTF-8"),
        (b" " * (2**20 + 1), "limit"),
    ],
    ids=["shifted", "twice", "no header", "utf-16", "large"],
)
def test_doubtful_speaker_info_is_refused(tmp_path, content, message):
    (tmp_path / "info.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_genders(tmp_path / "info.txt", ["p225"])


def test_the_split_takes_15_percent_of_each_speaker():
    labels = np.repeat([0, 1, 2], [400, 20, 2])
    held = hold_out(labels, 0)
    assert np.bincount(labels[held]).tolist() == [60, 3, 1]
    assert np.array_equal(held, hold_out(labels, 0))
    assert not np.array_equal(held, hold_out(labels, 1))


def test_real_vctk_files(shared_data):
    corpus = find_corpus(shared_data / "vctk_samples")
    assert corpus.speakers == ("p225", "p226", "p227", "p228")
    table = shared_data / "vctk_samples" / "VCTK-Corpus" / "speaker-info.txt"
    genders = read_genders(table, [*corpus.speakers, "p280", "p376"])
    assert genders == {"p225": "F", "p226": "M", "p227": "M", "p228": "F", "p376": "M"}
    spectrograms = read_spectrograms(corpus.files)
    assert spectrograms.shape == (12, 257, 128)
    assert (spectrograms.max(axis=(1, 2)) > 5).all()  # speech, not the silence before it

import io
import json
import shutil

import numpy as np
import pytest
import torch

from qiskit_learnobs import BudgetError
from qiskit_learnobs.experiments.paper.network import (
    Recipe,
    SpeakerNetwork,
    read_archive,
    write_archive,
)
from qiskit_learnobs.experiments.paper.recordings import Corpus, read_spectrograms
from qiskit_learnobs.experiments.paper.speakers import load_network, reproduce_speakers, split_rows
from tests.experiments.paper.voices import PITCHES, record, record_speakers


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    voices, out = (
        record_speakers(tmp_path_factory.mktemp("more"), 10),
        tmp_path_factory.mktemp("out"),
    )
    return reproduce_speakers(voices, out, trials=1, epochs=9, variants=["tuned", "baseline"])


def test_the_network_has_the_papers_shape():
    network = SpeakerNetwork("abcdefghij", Recipe("separate"))
    assert network.linear.weight.shape == (10, 12_672)
    assert (len(network.convolutions), network.qnn.circuit.num_qubits) == (3, 10)
    assert network.head.observable.shape == (10, 4)
    assert network(torch.rand(2, 257, 128)).shape == (2, 10)
    assert SpeakerNetwork("abcdefghijkl", Recipe("z"))(torch.rand(1, 257, 128)).shape == (1, 12)


def test_variants_start_alike_and_leave_torchs_generator_alone():
    state = torch.get_rng_state()
    z, separate = (SpeakerNetwork("ab", Recipe(name), 3).state_dict() for name in ("z", "separate"))
    assert [name for name in z if not torch.equal(z[name], separate[name])] == ["head.observable"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_saved_model_names_the_speaker_of_new_recordings(trained, tmp_path):
    new = [record(tmp_path / f"{n}.flac", pitch, 99, 44_100) for n, pitch in PITCHES.items()]
    assert [trial.score for trial in trained.trials] == [1, 1]
    for where in ({}, {"backend": "aer_shots", "seed": 0}):
        network = load_network(trained.folder / "model.npz", **where)
        assert [name for name, _ in network.identify(new)] == list(PITCHES)
    assert (network.usage.jobs, network.usage.shots) == (1, 3 * 2 * 1024)


def test_the_recorded_spectrum_is_that_of_the_dense_matrices(trained):
    layer = load_network(trained.folder / "model.npz").head
    operators = layer.qnn.observables.to_operators(layer.observable.detach().numpy())
    values = np.linalg.eigvalsh([operator.to_matrix().real for operator in operators])
    last = trained.trials[0].history[-1]
    assert (last["min_eigenvalue"], last["max_eigenvalue"]) == pytest.approx(
        (values.min(), values.max())
    )


def test_our_features_do_not_depend_on_loudness(voices):
    spectrograms = read_spectrograms([voices / "ann" / "0.wav"])
    features = Recipe("tuned").features
    np.testing.assert_allclose(features(spectrograms / 50), features(spectrograms), atol=1e-4)


@pytest.mark.parametrize(
    ("variant", "shots"),
    [("z", None), ("shared", None), ("separate", 4), ("classical", None), ("tuned", None)],
)
def test_a_resumed_trial_equals_an_unbroken_one(voices, tmp_path, monkeypatch, variant, shots):
    settings = {"trials": 1, "epochs": 3, "variants": [variant], "shots": shots}
    unbroken = reproduce_speakers(voices, tmp_path / "unbroken", **settings)
    save = SpeakerNetwork.save

    def interrupt_the_second_epoch(network, path, run, history, arrays):
        if len(history) == 2:
            raise KeyboardInterrupt
        save(network, path, run, history, arrays)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SpeakerNetwork, "save", interrupt_the_second_epoch)
        reproduce_speakers(voices, tmp_path / "resumed", **settings)
    resumed = reproduce_speakers(voices, tmp_path / "resumed", **settings)
    for got, expected in zip(*(r.trials[0].history for r in (resumed, unbroken)), strict=True):
        assert got == pytest.approx(expected, rel=1e-12)
    np.testing.assert_equal(*(read_archive(r.folder / "model.npz")[1] for r in (resumed, unbroken)))
    assert resumed.usage.jobs == unbroken.usage.jobs - unbroken.trials[0].history[0]["jobs"]
    assert reproduce_speakers(voices, tmp_path / "resumed", **settings).usage.jobs == 0


def test_a_first_step_moves_the_observable_at_the_papers_rate(voices, tmp_path):
    reproduce_speakers(voices, tmp_path, trials=1, epochs=1, variants=["scaled-z"])
    observable = load_network(tmp_path / "model.npz").head.observable.detach().numpy()
    np.testing.assert_allclose(np.abs(observable - [1, -1]), 0.1, atol=1e-4)  # Adam: ± its rate


def test_a_folder_never_mixes_recordings(voices, tmp_path):
    own, out = shutil.copytree(voices, tmp_path / "voices"), tmp_path / "out"
    settings = {"trials": 1, "epochs": 1, "variants": ["classical"]}
    first = reproduce_speakers(voices, out, **settings)
    assert reproduce_speakers(own, out, **settings).trials == first.trials
    with pytest.raises(ValueError, match="holds results for speakers"):
        reproduce_speakers(own, out, speakers=["ann", "cy"], **settings)
    shutil.copy(out / "trials/classical-0.npz", out / "trials/classical-1.npz")
    with pytest.raises(ValueError, match="another run or trial"):
        reproduce_speakers(own, out, **settings | {"trials": 2})
    record(own / "ann" / "0.wav", 900, sentence=50)
    with pytest.raises(ValueError, match="holds results for recordings"):
        reproduce_speakers(own, out, **settings)


def test_an_unreadable_recording_is_named_before_anything_is_written(voices, tmp_path):
    own = shutil.copytree(voices, tmp_path / "voices")
    (own / "bob" / "broken.wav").write_text("not audio")
    with pytest.raises(ValueError, match=r"broken\.wav"):
        reproduce_speakers(own, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_validation_never_touches_the_test_recordings():
    corpus = Corpus(("a", "b"), (), np.repeat([0, 1], 40), "")
    (train, test), (inner, scored) = split_rows(corpus), split_rows(corpus, validation=True)
    assert sorted([*train, *test]) == list(range(80))
    assert sorted([*inner, *scored]) == train.tolist()


def test_one_cap_covers_all_trials(voices, tmp_path):
    settings = {"trials": 2, "epochs": 1, "variants": ["z", "tuned"], "shots": 4}
    needed = reproduce_speakers(voices, tmp_path / "free", **settings).usage.qpu_seconds
    with pytest.raises(BudgetError, match="simulator"):
        reproduce_speakers(voices, tmp_path / "capped", max_qpu_seconds=needed - 0.01, **settings)
    assert not (tmp_path / "capped").exists()
    capped = reproduce_speakers(voices, tmp_path / "capped", max_qpu_seconds=needed + 1, **settings)
    assert capped.usage.qpu_seconds == pytest.approx(needed)


def test_a_format_1_checkpoint_opens(stored, voices):
    network = load_network(stored / "speaker-checkpoint.npz")
    spectrograms = read_spectrograms([voices / name / "0.wav" for name in PITCHES])
    expected = json.loads((stored / "speaker-logits.json").read_text())
    np.testing.assert_allclose(
        network.logits(network.recipe.features(spectrograms)), expected, atol=1e-3
    )


@pytest.mark.parametrize(
    ("header", "arrays", "message"),
    [
        ({"format": 2}, {}, "format 2"),
        ({"kind": "other"}, {}, "not a speaker model"),
        ({"variant": "new"}, {}, "damaged: Unknown variant"),
        ({"speakers": "ann"}, {}, "damaged: speakers"),
        ({"speakers": ["ann", "bob"]}, {}, "damaged: network.head.observable"),
        ({}, {"network.linear.bias": np.full(10, np.nan)}, "finite"),
    ],
)
def test_a_changed_model_is_refused(trained, tmp_path, header, arrays, message):
    own_header, own_arrays = read_archive(trained.folder / "model.npz")
    write_archive(tmp_path / "model.npz", own_header.model_dump() | header, own_arrays | arrays)
    with pytest.raises(ValueError, match=message):
        load_network(tmp_path / "model.npz")


def test_other_files_are_refused_and_nothing_is_unpickled(trained, tmp_path):
    pickled, checkpoint, large = io.BytesIO(), io.BytesIO(), io.BytesIO()
    np.savez(pickled, header=np.array([{"format": 1}]))
    torch.save({"weights": torch.zeros(2)}, checkpoint)
    np.savez_compressed(large, header=np.zeros(2**26 + 1, np.uint8))
    whole = (trained.folder / "model.npz").read_bytes()
    flipped = whole[:5_000] + bytes([whole[5_000] ^ 1]) + whole[5_001:]
    for content in (
        b"",
        b"{}",
        whole[:-100],
        flipped,
        *(f.getvalue() for f in (pickled, checkpoint, large)),
    ):
        (tmp_path / "model.npz").write_bytes(content)
        with pytest.raises(ValueError, match="not a speaker model, or is damaged"):
            load_network(tmp_path / "model.npz")

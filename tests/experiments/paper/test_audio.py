import numpy as np
import pytest
import soundfile
import torch

from qiskit_learnobs.experiments.paper.recordings import read_audio, read_spectrograms, spectrogram
from tests.experiments.paper.voices import record, voice


def test_it_is_the_magnitude_of_torchs_stft():
    wave = np.random.default_rng(0).normal(size=512 + 127 * 160).astype(np.float32)
    window = torch.hann_window(512)
    stft = torch.stft(torch.tensor(wave), 512, 160, 512, window, center=False, return_complex=True)
    np.testing.assert_allclose(spectrogram(wave), stft.abs()[:, :128], atol=1e-4)


def test_room_noise_around_the_speech_is_skipped():
    rng = np.random.default_rng(0)
    speech, before, after = (rng.normal(size=n).astype(np.float32) for n in (20_832, 48_000, 9_999))
    recording = np.concatenate([before / 10, speech, after / 10])
    np.testing.assert_array_equal(spectrogram(recording), spectrogram(speech))


@pytest.mark.parametrize("samples", [1, 160, 511, 5_000])
def test_a_short_clip_is_padded(samples):
    magnitudes = spectrogram(np.ones(samples, np.float32))
    assert magnitudes.shape == (257, 128)
    assert not magnitudes[:, 32:].any()


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 48_000, 1, "PCM_24"),
        ("a.wav", 44_100, 2, "FLOAT"),
        ("a.flac", 22_050, 2, "PCM_16"),
        ("Zoë 1.WAV", 8_000, 1, "PCM_16"),
        ("a.aiff", 16_000, 6, "PCM_16"),
    ],
)
def test_rate_channels_and_format_do_not_matter(tmp_path, name, rate, channels, subtype):
    wave = np.repeat(voice(300, 0, rate)[:, None], channels, axis=1)
    soundfile.write(tmp_path / name, wave, rate, subtype)
    plain, other = read_spectrograms([record(tmp_path / "plain.wav", 300), tmp_path / name])
    np.testing.assert_allclose(other, plain, atol=2e-3 * plain.max())


@pytest.mark.parametrize(
    ("name", "kind", "subtype"),
    [("a.mp3", "MP3", None), ("a.ogg", "OGG", "VORBIS"), ("a.opus", "OGG", "OPUS")],
)
def test_lossy_formats_keep_the_spectrum(tmp_path, name, kind, subtype):
    soundfile.write(tmp_path / name, voice(300, 0, 48_000), 48_000, subtype, format=kind)
    both = read_spectrograms([record(tmp_path / "plain.wav", 300), tmp_path / name])
    plain, lossy = both.mean(axis=2)
    np.testing.assert_allclose(lossy, plain, atol=0.05 * plain.max())


def test_speech_on_one_stereo_channel_is_heard(tmp_path):
    wave = voice(300, 0)
    soundfile.write(tmp_path / "a.wav", np.stack([0 * wave, wave], axis=1), 16_000)
    np.testing.assert_allclose(read_audio(tmp_path / "a.wav"), wave / 2, atol=1e-4)


def test_sound_above_8_khz_does_not_fold_back(tmp_path):
    t = np.arange(72_000) / 48_000
    wave = 0.3 * (np.sin(2 * np.pi * 1_000 * t) + np.sin(2 * np.pi * 12_000 * t))
    soundfile.write(tmp_path / "a.wav", wave, 48_000)
    spectrum = read_spectrograms([tmp_path / "a.wav"])[0].mean(axis=1)
    assert spectrum[32] == pytest.approx(0.3 * 512 / 4, rel=1e-2)
    assert spectrum[128] < 1e-2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.wav", b"", "Cannot read"),
        ("bad.wav", b"<html>Not found</html>", "Cannot read"),
        ("bad.raw", b"\1" * 1000, "Cannot read"),
        ("bad.wav", np.zeros(0), "empty or silent"),
        ("bad.wav", np.zeros(1000), "empty or silent"),
        ("bad.wav", np.full(1000, np.nan), "NaN"),
    ],
)
def test_an_unusable_file_is_named(tmp_path, name, content, message):
    if isinstance(content, bytes):
        (tmp_path / name).write_bytes(content)
    else:
        soundfile.write(tmp_path / name, content, 16_000, "FLOAT")
    with pytest.raises(ValueError, match=message) as caught:
        read_audio(tmp_path / name)
    assert str(tmp_path / name) in str(caught.value)


def test_a_flac_file_cut_short_is_named(tmp_path):
    path = record(tmp_path / "cut.flac")
    path.write_bytes(path.read_bytes()[:3_000])
    with pytest.raises(ValueError, match=r"cut\.flac"):
        read_audio(path)

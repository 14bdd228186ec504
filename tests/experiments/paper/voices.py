"""Synthetic speech: each speaker is a pitch, and each sentence a seed."""

import numpy as np
import soundfile

PITCHES = {"ann": 900, "bob": 120, "cy": 2500}


def voice(pitch, sentence, rate=16_000, seconds=1.4):
    rng = np.random.default_rng([pitch, sentence])
    t = np.arange(round(rate * seconds)) / rate
    own = pitch * rng.uniform(0.97, 1.03)
    tone = sum(np.sin(2 * np.pi * k * own * t + rng.uniform(0, 6)) / k for k in (1, 2))
    return 0.2 * tone * (0.7 + 0.3 * np.sin(2 * np.pi * rng.uniform(2, 5) * t))


def record(path, pitch=200, sentence=0, rate=16_000, seconds=1.4):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, voice(pitch, sentence, rate, seconds), rate)
    return path


def record_speakers(folder, sentences=4, speakers=PITCHES):
    for name in speakers:
        for sentence in range(sentences):
            record(folder / name / f"{sentence}.wav", PITCHES[name], sentence)
    return folder

"""Score trained speaker models on their test recordings, exactly and then with sampled shots."""

import argparse
import json
from contextlib import closing
from pathlib import Path

import numpy as np

from qiskit_learnobs.experiments.paper.recordings import find_corpus, read_spectrograms
from qiskit_learnobs.experiments.paper.speakers import load_network, split_rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings")
    parser.add_argument("results", type=Path, help="the output folder of `reproduce speakers`")
    parser.add_argument("--variants", nargs="+", default=["z", "separate", "tuned"])
    parser.add_argument("--backend", default="aer_shots")
    parser.add_argument("--shots", type=int, nargs="+", default=[1024])
    options = parser.parse_args()
    settings = json.loads((options.results / "run.json").read_text())["settings"]
    corpus = find_corpus(options.recordings, settings["speakers"])
    if corpus.digest != settings["recordings"]:
        parser.error("the models were trained on other recordings")
    rows = split_rows(corpus, settings["seed"], settings["validation"])[1]
    spectrograms = read_spectrograms([corpus.files[row] for row in rows])

    def score(path, **where):
        with closing(load_network(path, **where)) as network:
            logits = network.logits(network.recipe.features(spectrograms))
        return np.mean(logits.argmax(axis=1) == corpus.labels[rows])

    for variant in options.variants:
        paths = sorted((options.results / "trials").glob(f"{variant}-[0-9]*.npz"))
        exact = np.array([score(path) for path in paths])
        for shots in options.shots:
            where = {"backend": options.backend, "shots": shots}
            sampled = np.array([score(path, seed=n, **where) for n, path in enumerate(paths)])
            lost = 100 * (exact - sampled)
            print(
                f"{variant}, {len(paths)} models: exact {exact.mean():.3f}, {shots} shots "
                f"{sampled.mean():.3f}; points lost: mean {lost.mean():.2f}, worst {lost.max():.2f}"
            )


if __name__ == "__main__":
    main()

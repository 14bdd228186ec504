"""Time one whole speaker trial, and the part of it that is spent in the quantum layer."""

import argparse
import tempfile
from time import perf_counter

import torch
from torch.nn.modules import module

from qiskit_learnobs.experiments.paper.speakers import reproduce_speakers
from qiskit_learnobs.torch import QNNLayer


class Stopwatch:
    """Times every QNNLayer's forward passes, and its backward passes from output to input."""

    def __init__(self):
        self.seconds, self.first_pass = 0.0, None
        module.register_module_forward_pre_hook(self.before)
        module.register_module_forward_hook(self.after)

    def before(self, layer, inputs):
        if isinstance(layer, QNNLayer):
            self.start()
            self.first_pass = self.first_pass or self.started

    def after(self, layer, inputs, output):
        if isinstance(layer, QNNLayer):
            self.stop()
            if output.requires_grad:
                output.register_hook(self.start)
                inputs[0].register_hook(self.stop)

    def start(self, gradient=None):
        self.started = perf_counter()

    def stop(self, gradient=None):
        self.seconds += perf_counter() - self.started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings")
    parser.add_argument("--variant", default="separate")
    options = parser.parse_args()
    torch.set_num_threads(1)
    watch, start = Stopwatch(), perf_counter()
    with tempfile.TemporaryDirectory() as out:
        results = reproduce_speakers(options.recordings, out, trials=1, variants=[options.variant])
        end = perf_counter()
    epochs, training = len(results.trials[0].history), end - watch.first_pass
    print(f"trial: {end - start:.1f} s, of which {watch.first_pass - start:.1f} s before training")
    print(f"epoch: {training / epochs:.3f} s, {watch.seconds / training:.1%} in the quantum layer")


if __name__ == "__main__":
    main()

"""Backends, and the execution of circuits on them."""

lazy from qiskit_learnobs.backends.budget import (
    DEFAULT_QPU_SECONDS,
    WORST_BILL,
    allowance_left,
    counting,
)
lazy from qiskit_learnobs.backends.layout import tiles_of
lazy from qiskit_learnobs.backends.profiles import (
    Profile,
    get_profile,
    load_profiles,
    make_profile,
    user_file,
)
lazy from qiskit_learnobs.backends.resolution import describe
lazy from qiskit_learnobs.backends.sampler_estimator import SamplerEstimator
lazy from qiskit_learnobs.backends.tiled_sampler import TiledSampler

__all__ = [
    "DEFAULT_QPU_SECONDS",
    "WORST_BILL",
    "Profile",
    "SamplerEstimator",
    "TiledSampler",
    "allowance_left",
    "counting",
    "describe",
    "get_profile",
    "load_profiles",
    "make_profile",
    "tiles_of",
    "user_file",
]

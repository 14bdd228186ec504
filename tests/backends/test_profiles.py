import traceback
from pathlib import Path

import pytest

from qiskit_learnobs.backends import Profile, get_profile, load_profiles
from qiskit_learnobs.backends.profiles import make_profile

TOKEN = "dummyDUMMY0" * 4
CRN = f"crn:v1:bluemix:public:quantum-computing:us-east:a/{'0a' * 16}:{'1b' * 4}-{'2c' * 13}::"


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LEARNOBS_BACKENDS", raising=False)


def write_profiles(text):
    Path("backends.yaml").write_text(text)


def test_shipped_profiles():
    assert {name: (p.kind, p.shots, p.mode) for name, p in load_profiles().items()} == {
        "statevector": ("statevector", None, "job"),
        "statevector_noisy": ("statevector", 1024, "job"),
        "aer_statevector": ("aer", None, "job"),
        "aer_shots": ("aer", 1024, "job"),
        "aer_noisy": ("aer", 1024, "job"),
        "ibm": ("ibm", 1024, "job"),
        "ibm_batch": ("ibm", 1024, "batch"),
        "ibm_session": ("ibm", 1024, "session"),
    }


def test_noisy_profiles_model_the_same_device():
    noisy = {name: p.device for name, p in load_profiles().items() if p.noisy and not p.billed}
    assert noisy == {"statevector_noisy": "fake_kingston", "aer_noisy": "fake_kingston"}


def test_user_file_overrides_keys_and_adds_profiles():
    write_profiles(
        f"ibm: {{device: ibm_fez, instance: '{CRN}'}}\n"
        "mitigated: {extends: ibm, resilience_level: 1, tags: [thesis], initial_layout: [3, 4]}\n"
        "custom: {kind: aer, gate_error: 1e-3}\n"
    )
    mitigated = get_profile("mitigated")
    assert (mitigated.name, mitigated.device, mitigated.instance) == ("mitigated", "ibm_fez", CRN)
    assert (mitigated.shots, mitigated.tags, mitigated.initial_layout) == (
        1024,
        ("thesis",),
        (3, 4),
    )
    assert (get_profile("ibm").resilience_level, mitigated.resilience_level) == (0, 1)
    assert get_profile("custom") == Profile("custom", "aer", gate_error=0.001)
    write_profiles("# nothing\n")
    assert get_profile("ibm").device is None


def test_environment_variable_overrides_the_local_file(monkeypatch):
    write_profiles("aer_shots: {shots: 1}")
    monkeypatch.setenv("LEARNOBS_BACKENDS", "other.yaml")
    with pytest.raises(FileNotFoundError, match=r"LEARNOBS_BACKENDS names other\.yaml"):
        load_profiles()
    Path("other.yaml").write_text("aer_shots: {shots: 2}")
    assert get_profile("aer_shots").shots == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("aer_shots: {shot: 5}", "profile 'aer_shots': Unknown key 'shot'. Did you mean 'shots'"),
        ("aer_shot: {shots: 5}", "needs 'kind' or 'extends'.*Did you mean 'aer_shots'"),
        ("x: {extends: imb}", "Unknown profile 'imb'. Did you mean 'ibm'"),
        ("x: {kind: air}", "Did you mean 'aer'"),
        ("statevector: {kind: ibm}", "kind must stay 'statevector'"),
        ("aer_shots: {extends: ibm}", "kind must stay 'aer'"),
        ("aer_shots: {mode: batch}", "mode does not apply"),
        ("aer_shots: {shots: 0}", "shots must be a whole number of at least 1, got 0"),
        ("aer_shots: {shots: 1.5}", "shots must be a whole number"),
        ("aer_shots: {noise_scale: 2}", "noise_scale needs a device"),
        ("aer_shots: {gate_error: 2}", "gate_error must be from 0 to 1"),
        ("aer_noisy: {gate_error: 0.1}", "Use noise_scale"),
        ("statevector: {noise_scale: 2}", "noise_scale needs a device"),
        ("statevector_noisy: {readout_error: 0.1}", "Use noise_scale"),
        ("statevector_noisy: {resilience_level: 1}", "resilience_level does not apply"),
        ("aer_noisy: {kind: statevector}", "kind must stay 'aer'"),
        ("ibm: {resilience_level: 3}", "limited to 2"),
        ("ibm: {tiling: maybe}", "true or false"),
        ("ibm: {tiling: }", "true or false"),
        ("ibm: {initial_layout: [1, 1]}", "must not repeat"),
        ("ibm: {tags: thesis}", "a list"),
        ("ibm: {dynamical_decoupling: XY8}", "Choose from: XX, XpXm, XY4"),
        ("ibm: job", "indented keys"),
        ("- ibm", "map each profile's name"),
        ("7: {kind: aer}", "name must be text"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(text, message):
    write_profiles(text)
    with pytest.raises(ValueError, match=rf"^backends\.yaml.*{message}"):
        load_profiles()


@pytest.mark.parametrize(
    "text",
    [
        "ibm: {token: TOKEN}",
        "ibm: {options: {api_key: TOKEN}}",
        "QISKIT_IBM_TOKEN: TOKEN",
        "ibm: {account: TOKEN}",
        "ibm: {shots: TOKEN}",
        "ibm: {tags: [TOKEN]}",
        "ibm: {TOKEN: }",
        "TOKEN",
        "ibm:\n  token: TOKEN: [",
        "ibm: {account: *TOKEN}",
        "ibm: {account: !TOKEN x}",
        "ibm: {account: !!int TOKEN}",
    ],
)
def test_token_in_a_file_is_rejected_and_absent_from_the_traceback(text):
    write_profiles(text.replace("TOKEN", TOKEN).replace(f"IBM_{TOKEN}", "IBM_TOKEN"))
    with pytest.raises(ValueError, match=r"token|YAML") as exc_info:
        load_profiles()
    assert TOKEN.lower() not in "".join(traceback.format_exception(exc_info.value)).lower()


def test_token_in_an_argument_is_rejected_and_absent_from_the_message():
    for call in (
        lambda: get_profile(TOKEN),
        lambda: Profile("custom", "ibm", account=TOKEN),
        lambda: make_profile("custom", {"kind": "ibm", "token": TOKEN}),
    ):
        with pytest.raises(ValueError, match="save_account") as exc_info:
            call()
        assert TOKEN not in str(exc_info.value)

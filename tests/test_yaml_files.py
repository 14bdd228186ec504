import pytest

from qiskit_learnobs.yaml_files import read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(30)
)
DEEP_BY_ALIAS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))


def read(tmp_path, content):
    path = tmp_path / "file.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_yaml(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_people_intend(tmp_path, encoding):
    text = "a: &a {rate: 1e-2, day: 2026-01-02}\r\nb: {<<: *a, rate: 1_000, at: 1:30, é: off}\r\n"
    assert read(tmp_path, text.encode(encoding)) == {
        "a": {"rate": 0.01, "day": "2026-01-02"},
        "b": {"rate": 1000, "day": "2026-01-02", "at": "1:30", "é": False},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * 2**17, "larger than the limit"),
        ("[" * 60_000, "nested deeper"),
        ("- " * 30_000, "nested deeper"),
        (DEEP_BY_ALIAS, "nested deeper"),
        (BOMB, "expands past"),
        (MERGE_BOMB, "expands past"),
        (f"[&a {'x' * 30_000}{',*a' * 1000}]", "expands past"),
        ("&a [*a]", "expands past"),
        ("a: 1\nb: 2\na: 3", "repeats on line 3 a key of line 1"),
        ("shots: [64, 1,024]", "leading zero on line 1"),
        ("a:\n\tb: 1", "line 2, column 1: a tab"),
        ("a: é".encode("cp1252"), "not UTF-8"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
    ids=lambda value: repr(value[:12]),
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_no_break_space_from_a_web_page_is_named(tmp_path):
    path = tmp_path / "backends.yaml"
    path.write_text("mine:\n  kind:\xa0aer\n  shots: 5\n", "utf-8")
    with pytest.raises(ValueError, match="Line 2 has a no-break space"):
        read_yaml(path)

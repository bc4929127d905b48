"""Key files and variables, as people write them."""

import random
import string

import pytest

from octavo.config.api_keys import KeyStore
from octavo.errors import StartupError


def accepted(store, *candidates):
    return [key for key in candidates if store.identify([key])]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "keys"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_comments_quotes_and_spaces_are_no_part_of_a_key(file, newline):
    lines = ["# production keys", " k1\t", "", "k2  # second team", '"k3"', "'k 4' # x", "k#5"]
    file.write_text("\n".join([*lines, "#old", "YWJj=="]), "utf-8-sig", newline=newline)
    keys = ["k1", "k2", "k3", "k 4", "k#5", "YWJj=="]
    others = ["# production keys", "k2  # second team", '"k3"', "#old", "old", "k", "", "env"]
    assert accepted(KeyStore(str(file), None, {"OCTAVO_API_KEY": "env"}), *keys, *others) == keys


@pytest.mark.parametrize(
    "line",
    [
        *(
            '"# keys, ours"',
            "${KEY}",
            "$MY_KEY",
            "production keys",
            "keys:",
            "[team]",
            "//note",
            ";note",
            "---",
        ),
        *("OCTAVO_API_KEY=hidden", "export K=hidden", "- hidden", "hidden,alice", "hidden\talice"),
        *('["hidden"]', '"hidden",', '"hidden', '""', "“hidden”", "hidden;"),
    ],
)
def test_a_line_that_is_not_plainly_a_key_is_refused_by_its_number(file, line):
    file.write_text(f"good\n{line}\n")
    with pytest.raises(StartupError, match=r"^(?!.*hidden).*line 2"):
        KeyStore(str(file), None, {})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n# none\n", "holds no key"),
        ("k1".encode("utf-16"), "save it as UTF-8"),
        ("k1".encode("utf-16-le"), "save it as UTF-8"),
        (None, "No such file"),
    ],
)
def test_a_file_with_no_usable_key_ends_the_start(file, content, cause):
    if content:
        file.write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        KeyStore(str(file), None, {})


@pytest.mark.parametrize("variable", ["OCTAVO_API_KEY", "OCTAVO_ADMIN_KEY"])
def test_a_variable_gives_its_keys_and_may_not_be_empty(variable):
    for value in ("k7$F #q", '"k7$F #q"', " 'k7$F #q'\r\n", "# two\nother\n'k7$F #q'"):
        store = KeyStore(environ={variable: value})
        assert accepted(store, "k7$F #q", "k7$F", "", "# two") == ["k7$F #q"]
    for value in ("", " \n", '""'):
        with pytest.raises(StartupError, match=f"{variable} is set but empty"):
            KeyStore(environ={variable: value})


@pytest.mark.parametrize("heading", ["key", "API Keys", '"api_key"', "OCTAVO_API_KEY"])
def test_a_column_heading_is_refused(file, heading):
    file.write_text(f"{heading}\nk1\n")
    with pytest.raises(StartupError, match="line 1, looks like a column heading"):
        KeyStore(str(file), None, {})


@pytest.mark.parametrize("value", ["# set me", "${OCTAVO_API_KEY}", "$(openssl rand -hex 24)"])
def test_a_placeholder_in_the_variable_is_no_key(value):
    with pytest.raises(StartupError, match="OCTAVO_API_KEY has a"):
        KeyStore(environ={"OCTAVO_API_KEY": value})


@pytest.mark.parametrize("texts", [("a\nb", "a"), ("a", "a\nb", "a"), ("b", "a")])
def test_no_change_to_the_file_makes_a_key_an_admin(file, monkeypatch, texts):
    monkeypatch.setattr("octavo.config.api_keys._RELOAD_SECONDS", -1)
    file.write_text(texts[0])
    store = KeyStore(str(file), None, {})
    for text in texts[1:]:
        file.write_text(text)
        assert not store.identify(["a"]).is_admin


def test_any_quoted_key_is_read_exactly(file):
    draw, letters = random.Random(0), string.ascii_letters + string.punctuation.replace('"', " ")
    keys = ["k" + "".join(draw.choices(letters, k=20)).strip() for _ in range(500)]
    file.write_text("".join(f'"{key}" # a "note"\n' for key in keys))
    assert accepted(KeyStore(str(file), None, {}), *keys) == keys


def test_a_file_that_goes_bad_never_opens_the_server(file, monkeypatch, caplog):
    monkeypatch.setattr("octavo.config.api_keys._RELOAD_SECONDS", -1)
    file.write_text("k1\nk2\n")
    store = KeyStore(str(file), None, {})
    for text, left in [("k2\nnot a key\n", ["k2"]), ("", []), ("k3", ["k3"])]:
        file.write_text(text)
        assert accepted(store, "k1", "k2", "k3", "not a key", "") == left
    file.unlink()
    assert accepted(store, "k3", "") == [] and store.required
    assert len(caplog.records) == 3  # once for each problem


def test_an_admin_key_or_the_only_key_sees_every_tenant():
    def admins(**environ):
        store = KeyStore(environ=environ)
        return [key for key in accepted(store, "a", "b", "c") if store.identify([key]).is_admin]

    assert admins(OCTAVO_API_KEY="a") == admins(OCTAVO_API_KEY="a\na") == ["a"]
    assert admins(OCTAVO_API_KEY="a\nb") == []
    assert admins(OCTAVO_API_KEY="a", OCTAVO_ADMIN_KEY="c") == ["c"]

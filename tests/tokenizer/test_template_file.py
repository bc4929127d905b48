"""A chat template's file is read as it was meant, or refused at start with its cause."""

import json

import pytest

from octavo.errors import StartupError
from octavo.tokenizer.template_file import read_template

TEMPLATE = '{% for m in messages %}\n{{ m["role"] }} → {{ m.content }}\n{% endfor %}'
WRAPPED = json.dumps({"bos_token": "<s>", "chat_template": TEMPLATE}, indent=2)


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=str)
@pytest.mark.parametrize("text", [TEMPLATE, f"{TEMPLATE}\n\n  ", WRAPPED, json.dumps(TEMPLATE)])
def test_a_template_is_read_bare_or_out_of_json(tmp_path, text, saved):
    (tmp_path / "t").write_text(text, **{"encoding": "utf-8"} | saved)
    assert read_template(str(tmp_path / "t")) == TEMPLATE


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (TEMPLATE.encode("utf-16"), "not UTF-8"),
        ("{{ messages }} é".encode("cp1252"), "not UTF-8"),
        (WRAPPED[:-1].encode(), "not JSON"),
        (b'{"bos_token": "<s>"}', "under chat_template"),
        (rb"{% for m in messages %}\n{{ m.content }}{% endfor %}", "in place of line breaks"),
        (f"```jinja\n{TEMPLATE}\n```".encode(), "code fence"),
        (b"{{ prompt }}", "never reads `messages`"),
    ],
)
def test_any_other_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        read_template(str(tmp_path / "t"))

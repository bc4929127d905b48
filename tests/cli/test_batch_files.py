"""`octavo batch` on files as editors, spreadsheets and other programs save them."""

import json

import pytest

from tests.support.cli import jsonl, openai_row

ROWS = [
    openai_row("a", prompt="Café", temperature=1.0),
    openai_row("é", prompt="one, two"),
    openai_row(3),
]
PLAIN = {"prompt": "next\u2028line", "top_p": 1.0}


def dumped(text, **options):
    return "".join(json.dumps(json.loads(line), **options) + "\n" for line in lines_of(text))


def lines_of(text):
    return text.rstrip("\n").split("\n")


def as_jq(text):
    return dumped(text, separators=(",", ":"), ensure_ascii=False).replace(":1.0", ":1")


SAME = {
    "jq -c": as_jq,
    "sorted keys": lambda text: dumped(text, sort_keys=True),
    "BOM": lambda text: "\ufeff" + text,
    "BOM on each line": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "blank lines and indents": lambda text: text.replace("\n", " \n\n\t"),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
}
REFUSED = {
    "UTF-16": (lambda text: text.encode("utf-16"), "UTF-16"),
    "UTF-16LE with no BOM": (lambda text: dumped(text).encode("utf-16-le"), "UTF-16"),
    "UTF-16BE with no BOM": (lambda text: dumped(text).encode("utf-16-be"), "UTF-16"),
    "cp1252": (lambda text: as_jq(text).encode("cp1252"), "Windows-1252"),
    "array": (lambda text: f"[{','.join(lines_of(text))}]".encode(), "JSON array"),
    "array of lines": (lambda text: f"[\n{text.replace('}}', '}},')}]".encode(), "JSON array"),
    "pretty-printed": (lambda text: dumped(text, indent=2).encode(), "pretty-printed"),
    "CSV": (lambda text: b'id,prompt\r\n1,"Hi, there"\r\n', "CSV"),
    "Python": (lambda text: jsonl(map(repr, ROWS)).encode(), "double quotes"),
    "other fields": (lambda text: b'{"Question": "a"}\n' * 9, "but has 'Question'"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_input_in_another_encoding_or_format_gets_one_refusal_and_nothing_else(batch, echo, form):
    save, cause = REFUSED[form]
    batch.source.write_bytes(save(jsonl(ROWS)))
    result = batch.run()
    assert result.status == 1 and result.stderr.count(cause) == 1
    assert not echo.received and not batch.out.exists()


def test_a_bad_byte_late_in_the_input_is_found_before_anything_is_sent(batch, echo):
    batch.source.write_bytes(b'{"prompt": "a"}\n' * 999 + b'{"prompt": "caf\xe9"}\n')
    assert "line 1000 of" in batch.run().stderr and not echo.received


def test_an_empty_input_is_said_to_be_and_leaves_the_output_alone(batch):
    batch.write(PLAIN)
    batch.run()
    before = batch.lines()
    batch.write()
    assert "in.jsonl is empty" in batch.run().stderr and batch.lines() == before


@pytest.mark.parametrize("form", SAME)
def test_resaved_input_is_the_same_requests(batch, echo, form):
    batch.write(*ROWS, PLAIN)
    batch.run()
    before = batch.bodies()
    batch.source.write_bytes(SAME[form](jsonl([*ROWS, PLAIN])).encode())
    assert batch.run().status == 0 and batch.bodies() == before and len(echo.received) == 4


@pytest.mark.parametrize("form", SAME)
def test_resaved_output_resumes(batch, echo, form):
    batch.write(*ROWS)
    batch.run()
    before = batch.lines()
    batch.out.write_bytes(SAME[form](batch.out.read_text()).encode())
    batch.write(*ROWS, openai_row("new"))
    assert batch.run().status == 0 and len(echo.received) == 4
    assert batch.lines()[:3] == before and batch.lines()[3]["custom_id"] == "new"


DAMAGED = {
    "UTF-16": REFUSED["UTF-16"],
    "cp1252": REFUSED["cp1252"],
    "pretty-printed": REFUSED["pretty-printed"],
    "joined lines": (lambda text: text.replace("\n", "").encode(), "line 1"),
    "a cut in the middle": (lambda text: (text[:50] + "\n" + text).encode(), "line 1"),
    "a typo in the last line": (lambda text: (text[:-3] + "L}").encode(), "line 3"),
    "renamed fields": (lambda text: text.replace('"response"', '"answer"').encode(), "line 1"),
}


@pytest.mark.parametrize("form", DAMAGED)
def test_output_that_cannot_be_read_is_refused_and_left_as_it_is(batch, echo, form):
    save, cause = DAMAGED[form]
    batch.write(*ROWS)
    batch.run()
    batch.out.write_bytes(save(batch.out.read_text()))
    before, result = batch.files(), batch.run()
    assert result.status == 1 and cause in result.stderr
    assert batch.files() == before and len(echo.received) == 3


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"prompt": "a",}', "trailing comma at column 16"),
        ('{"prompt": "a", "seed": NaN}', "NaN"),
        ('{"prompt": "a", "messages": []}', "both prompt and messages"),
        ('{"prompt": "a", "custom_id": 1.5}', "string or an integer"),
        ('{"prompt": ' + "[" * 5000, "not JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_one_bad_row_is_named_and_the_others_are_answered(batch, row, cause):
    batch.write(*ROWS, row)
    result = batch.run()
    assert "3 answers and 1 errors" in result.stdout and cause in result.stderr

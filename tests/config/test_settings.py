"""Settings as users write them in YAML, flags and the environment."""

import contextlib
import itertools
import json
import shutil

import pytest
import yaml

from octavo.config.sampling_fields import sampling_overrides
from octavo.config.served_model import resolve
from octavo.config.settings import Settings, read_settings
from octavo.engine.sampling_params import SamplingParams
from octavo.errors import StartupError
from tests.support.engines import ROOT
from tests.support.settings_table import settings_table


def read(text, **environ):
    return read_settings(yaml.safe_load(text), environ)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("max-model-len: '8192'", "max_model_len", 8192),
        ("\ufeffmax_model_len: 8192\r\nseed: 1\r\n", "max_model_len", 8192),
        ("disable_prefix_caching: no", "disable_prefix_caching", False),
        ("disable_prefix_caching: 'false'", "disable_prefix_caching", False),
        ("local_files_only: yes", "local_files_only", True),
        ("quantization: no", "quantization", "none"),
        ("quantization: FP8", "quantization", "fp8"),
        ("quantization:", "quantization", "fp8"),
        ("device: cuda:0", "device", "cuda"),
        ("dtype: half", "dtype", "float16"),
        ("warmup_batches: [2, 4]", "warmup_batches", (2, 4)),
        ("warmup_batches: 2,4", "warmup_batches", (2, 4)),
        ("warmup_batches: 2", "warmup_batches", (2,)),
        ("warmup_batches: no", "warmup_batches", ()),
        ("allowed_origins: http://a/, http://b", "allowed_origins", ("http://a", "http://b")),
        ("""allowed_origins: '["*"]'""", "allowed_origins", ("*",)),
        ("allowed_origins: [http://a]", "allowed_origins", ("http://a",)),
        ("enable-auto-tool-choice: yes", "enable_auto_tool_choice", True),
        ("prefill_replicas: 2", "prefill_replicas", (2, 2)),
        ("prefill_replicas: 0:4", "prefill_replicas", (0, 4)),
        ("decode_replicas: '1 : 64'", "decode_replicas", (1, 64)),
        ("decode_replicas: 1-4", "decode_replicas", (1, 4)),
        ("decode_replicas: 0..4", "decode_replicas", (0, 4)),
        ("allowed_origins: https://A.org:443/chat", "allowed_origins", ("https://a.org",)),
        ("allowed_origins: a:3000", "allowed_origins", ("http://a:3000", "https://a:3000")),
        ("allowed_hosts: ['.a.org, b.org']", "allowed_hosts", ("*.a.org", "b.org")),
        ("max_replicas: 100", "max_replicas", 100),
        ("allowed_hosts: https://A.org:8000/, *.b.org", "allowed_hosts", ("a.org", "*.b.org")),
        ("decode_replicas: [1, 4]", "decode_replicas", (1, 4)),
        ("decode_replicas: '64'", "decode_replicas", (64, 64)),
        ("routing-policy: Round-Robin", "routing_policy", "round_robin"),
        ("revision: 1234567", "revision", "1234567"),
        ("hf_overrides: {rope_theta: 5}", "hf_overrides", {"rope_theta": 5}),
        ("""hf_overrides: '{"rope_theta": 5}'""", "hf_overrides", {"rope_theta": 5}),
    ],
)
def test_a_config_is_read_as_meant(text, name, value):
    assert getattr(read(text), name) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_modle_len: 5", "'max_modle_len'.*nearest is 'max_model_len'"),
        ("port: 9000", "http_options"),
        ("api_key: secret", "^(?!.*secret).*api_key_file"),
        ("max_model_len: lots", "max_model_len is 'lots'"),
        ("threads: yes", "threads"),
        ("block_size: 8", "multiple of 16"),
        ("quantization: hqq", "'fp8', 'int8', 'w8a8', 'int4'"),
        ("hf_overrides: '{'", "hf_overrides"),
        ("override_generation_config: {temprature: 1}", "temprature"),
        ("{min_replicas: 3, max_replicas: 2}", "min_replicas"),
        ("{max-num-seqs: 1, max_num_seqs: 2}", "twice"),
        ("decode_replicas: 1:4", "write decode_replicas: 1-4"),
        ("min_replicas: 1:4", "is 64.*write min_replicas: 1-4.*quotes"),
        ("max_replicas: 2:8", "is 128.*write min_replicas: 2-8"),
        ("models: [{model: a, min_replicas: 1:4}]", "entry 1.*1-4"),
        ("{min_replicas: 1-4, max_replicas: 3}", "leave max_replicas out"),
        ("min_replicas: '-1'", "a count or a range"),
        ("min_replicas: [1:4]", "1-4"),
        ("decode_replicas: 4:2", "2-4"),
        ("api_key_file:", "no value"),
        ("allowed_hosts: '*example.com'", "host's name"),
        ("allowed_origins: https://*.a.org", "wildcard"),
        ("revision: 1.10", "quotes"),
        ("allowed_hosts: ':80'", "host's name"),
        ("models: [{model: a, allow_unauthenticated: yes}]", "whole server"),
        ("decode_replicas: '4:1'", "decode_replicas"),
        ("decode_replicas: yes", "range such as 1-4"),
        ("ingress_replicas: '0:2'", "at least 1"),
        ("decode_policy: random", "'manual'"),
        ("request_timeout_s: 0", "request_timeout_s"),
        ("{model: a, models: [b]}", "not both"),
        ("models: [a, a]", "entry 2 of models: 'a' is taken"),
        ("models: [{seed: 1}]", "lacks model"),
        ("models: [{model: a, max_replica: 2}]", "entry 1.*'max_replicas'"),
        ("models: [{model: a, api_key_file: b}]", "whole server"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(StartupError, match=message):
        read(text).each_model()


def test_each_of_several_models_has_the_shared_settings_under_its_own():
    text = "{seed: 1, decode_replicas: 0:3, models: [a, {model: b, seed: 2, max-num-seqs: 4}]}"
    each = read(text, MODEL_PATH="c", MAX_MODEL_LEN="99", TENSOR_PARALLEL_SIZE="2").each_model()
    assert [(s.name, s.seed, s.max_num_seqs) for s in each] == [("a", 1, 256), ("b", 2, 4)]
    assert {(s.max_model_len, s.max_ranks) for s in each} == {(99, 8)}
    assert [pool.replicas for pool in each[1].pools] == [(1, 1), (0, 3)]


@pytest.mark.parametrize("given", ["2-4", "2..4", "'2:4'", "[2, 4]", "2 - 4"])
def test_min_replicas_takes_a_range(given):
    for text in ("min_replicas: {}", "{{min_replicas: {}, models: [a]}}"):
        (settings,) = read(text.format(given)).each_model()
        assert settings.pools[0].replicas == (2, 4)


def test_no_unquoted_range_becomes_a_count_and_a_quoted_count_stays_one():
    for least, most in itertools.combinations_with_replacement(range(1, 70), 2):
        with contextlib.suppress(StartupError):
            assert read(f"min_replicas: {least}:{most}").pools[0].replicas == (least, most)
    (settings,) = read("{min_replicas: '64', models: [a]}").each_model()
    assert settings.pools[0].replicas == (64, 64)


def test_vllms_parser_flags_get_one_line():
    assert read("{}").note is None
    note = read("{tool-call-parser: hermes, reasoning-parser: qwen3}").note
    assert note.startswith("--tool-call-parser and --reasoning-parser: not needed")


def test_vllms_switches_are_honoured_or_refused():
    assert not read("enable-prefix-caching: yes").engine_config().disable_prefix_caching
    assert read("enable-prefix-caching: no").engine_config().disable_prefix_caching
    with pytest.raises(StartupError, match="enable_chunked_prefill"):
        read("enable_chunked_prefill: no")


def test_variables_fill_in_and_a_key_wins():
    environ = {"MODEL_PATH": "a/b", "MAX_MODEL_LEN": "99", "OCTAVO_PORT": "tcp://127.0.0.1:8000"}
    settings = read("max_model_len: 7", **environ)
    assert (settings.model, settings.max_model_len) == ("a/b", 7)
    with pytest.raises(StartupError, match="from MAX_MODEL_LEN"):
        read("{}", MAX_MODEL_LEN="long")


def test_overrides_win_over_the_models_generation_config(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    generation = {"temperature": 0.6, "top_k": 20, "top_p": None, "eos_token_id": [7, 9]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    model = resolve(Settings(model=str(folder), override_generation_config={"top_k": 3}))
    defaults = SamplingParams(1, **sampling_overrides(model.defaults))
    assert (defaults.temperature, defaults.top_p, defaults.top_k) == (0.6, 1, 3)
    assert model.eos_token_ids == {2, 7, 9}


def test_the_docs_give_each_setting_as_it_is_declared():
    assert settings_table() in (ROOT / "docs/reference/settings.md").read_text()

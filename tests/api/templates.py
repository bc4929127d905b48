"""Small chat templates that write tool calls as each family's do, and answers in their formats."""

from typing import NamedTuple

_FRAME = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- if m.tool_calls %}CALLS{% endif %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif eager %}<think>{% endif %}{% endif %}"""
_EACH = "{% for call in m.tool_calls %}{% set f = call.function %}EACH{% endfor %}"
_SHORT_ID = (
    "{% if call.id | length != 9 %}{{ raise_exception('ids have nine letters') }}{% endif %}"
)
_ONLY_ONE = "{% if loop.length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"


def _template(each, before="", after=""):
    return _FRAME.replace("CALLS", before + _EACH.replace("EACH", each) + after)


class Family(NamedTuple):
    template: str | None
    said: str  # a call of `weather`, then one of `clock`


_WEATHER = '{"city": "Köln \\"}\\"", "days": 2, "tags": ["a"], "unit": null}'
_TAGGED = (
    f'<tool_call>\n{{"name": "weather", "arguments": {_WEATHER}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
_LISTED = (
    f'[{{"name": "weather", "arguments": {_WEATHER}}}, {{"name": "clock", "arguments": {{}}}}]'
)
_ITEM = _SHORT_ID + "{{ f | tojson }}{{ ', ' if not loop.last }}"
FAMILIES = {
    "no tools": Family(None, _TAGGED),
    "hermes": Family(_template("<tool_call>\n{{ f | tojson }}\n</tool_call>"), _TAGGED),
    "qwen3 coder": Family(
        _template(
            "<tool_call>\n<function={{ f.name }}>\n{% for key in f.arguments %}"
            "<parameter={{ key }}>\n{{ f.arguments[key] }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>"
        ),
        '<tool_call>\n<function=weather>\n<parameter=city>\nKöln "}"\n</parameter>\n'
        '<parameter=days>\n2\n</parameter>\n<parameter=tags>\n["a"]\n</parameter>\n'
        "<parameter=unit>\nnull\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    ),
    "llama 3": Family(
        _template(_ONLY_ONE + '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        f'<|python_tag|>{{"name": "weather", "parameters": {_WEATHER}}}; '
        '{"name": "clock", "parameters": {}}',
    ),
    "mistral 0.3": Family(_template(_ITEM, "[TOOL_CALLS] [", "]"), f"[TOOL_CALLS] {_LISTED}"),
    "mistral nemo": Family(_template(_ITEM, "[TOOL_CALLS][", "]"), f"[TOOL_CALLS]{_LISTED}"),
    "mistral small": Family(
        _template(_SHORT_ID + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        f"[TOOL_CALLS]weather[ARGS]{_WEATHER}[TOOL_CALLS]clock[ARGS]{{}}",
    ),
}
WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 1, "maxLength": 12.0},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-c]$"}, "maxItems": 2},
        "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    },
    "required": ["city", "days"],
    "$defs": {"unit": {"enum": ["celsius", "kelvin"]}},
}
FUNCTIONS = [
    {"name": "weather", "description": "The forecast.", "parameters": WEATHER_SCHEMA},
    {"name": "clock"},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [("weather", {"city": 'Köln "}"', "days": 2, "tags": ["a"], "unit": None}), ("clock", {})]

"""The fields of a response that repeat its request, in forms that every published schema takes."""

from octavo.api.protocols.responses.input_items import TextFormat
from octavo.api.protocols.responses.request import ResponsesBody
from octavo.engine.sampling_params import SamplingParams
from octavo.tokenizer.types import Json

_EFFORTS = "none", "low", "medium", "high", "xhigh"  # all that Open Responses allows
_BARE_FUNCTION = {"type": "function", "description": None, "parameters": None, "strict": False}


def echo(body: ResponsesBody, sampling: SamplingParams) -> Json:
    resolved = body.resolved
    effort = resolved.effort if resolved.effort in _EFFORTS else None
    return {
        "instructions": body.instructions,
        "tools": [_BARE_FUNCTION | spec["function"] for spec in resolved.tools.specs],
        "tool_choice": _tool_choice(body),
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": _format(resolved.format)},
        "reasoning": {"effort": effort, "summary": None},
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "top_logprobs": body.top_logprobs,
        "max_output_tokens": body.max_output_tokens,
        "max_tool_calls": body.max_tool_calls,
        "metadata": body.metadata,
        "prompt_cache_key": body.prompt_cache_key,
        "safety_identifier": body.safety_identifier,
        "previous_response_id": None,
        "truncation": "disabled",
        "store": False,
        "background": False,
        "service_tier": "default",
    }


def _tool_choice(body: ResponsesBody) -> str | Json:
    choice, offered = body.tool_choice, body.resolved.offered
    if not (offered and offered.names):
        return choice.mode
    functions = [{"type": "function", "name": name} for name in offered.names]
    if choice.type != "allowed_tools" and len(functions) == 1:
        return functions[0]
    mode = "required" if offered.required else "auto"
    return {"type": "allowed_tools", "mode": mode, "tools": functions}


def _format(form: TextFormat) -> Json:
    if form.type != "json_schema":
        return {"type": form.type}
    named = form.json_schema or form
    about = {"name": form.name, "description": form.description or ""}
    return {"type": form.type, "schema": named.schema_, "strict": bool(named.strict)} | about

"""The request fields of OpenAI, vLLM, SGLang and llama.cpp that are synonyms, refused or ignored.

A route that declares one of these fields obeys it, whatever these tables say.
"""

from pydantic import AliasChoices

from octavo.api.body import Unsupported

TOKEN_LIMITS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
)
_SYNONYMS = (
    TOKEN_LIMITS,
    ("min_tokens", "min_new_tokens"),
    ("n", "n_cmpl"),
    ("top_logprobs", "n_probs"),
    ("repetition_penalty", "repeat_penalty"),
    ("seed", "sampling_seed"),
    ("stop", "stop_sequences"),
    ("include_stop_str_in_output", "no_stop_trim"),
    ("add_special_tokens", "add_special"),
    ("request_id", "rid"),
    (
        "thinking_token_budget",
        "thinking_budget",
        "thinking_budget_tokens",
        "reasoning_budget",
        "reasoning_budget_tokens",
        "max_thinking_tokens",
    ),
)


def spellings(field: str) -> str | AliasChoices:
    """Returns every name under which a declared field may be sent."""
    for names in _SYNONYMS:
        if field in names:
            return AliasChoices(field, *(name for name in names if name != field))
    return field


def never(*names: str) -> Unsupported:
    """Refuses these fields, whatever their value."""
    return dict.fromkeys(names, ())


def only(neutral: object, *names: str) -> Unsupported:
    """Refuses these fields, unless their value is `neutral`."""
    return dict.fromkeys(names, (neutral,))


# Some routes declare and obey these. The others must not drop them in silence.
_ON_SOME_ROUTES: Unsupported = {
    **only(1, "n", "n_cmpl", "best_of"),
    **only(0, "top_logprobs", "n_probs"),
    **only(False, "logprobs", "echo", "return_token_ids", "continue_final_message"),
    **only(False, "return_tokens_as_token_ids", "return_logprob"),
    "top_logprobs_num": (0,),
    **only([], "tools", "functions"),
    **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
    "add_generation_prompt": (True,),
    **only("", "system", "instructions", "prompt", "input"),
    **only([], "messages", "mcp_servers"),
    "text": ("", {}, {"format": {"type": "text"}}),
    **never("input_ids", "sampling_params", "output_format", "prompt_logprobs"),
    **never("previous_response_id", "conversation"),
}
_OPENAI: Unsupported = {
    "suffix": ("",),
    "modalities": (["text"], []),
    **never("audio", "web_search_options", "moderation"),
}
_VLLM: Unsupported = {
    **only(False, "use_beam_search", "watermarking", "enable_response_messages"),
    **only(False, "return_prompt_text", "return_weight_versions"),
    **only([], "documents", "logprob_token_ids", "logits_processors", "previous_input_messages"),
    **only({}, "vllm_xargs", "kv_transfer_params", "ec_transfer_params", "repetition_detection"),
    "length_penalty": (1,),
    **only(True, "include_reasoning", "detokenize"),
    **never("prompt_embeds", "truncate_prompt_tokens", "allowed_token_ids"),
    **never("chat_template", "structural_tag", "guided_whitespace_pattern"),
}
_SGLANG: Unsupported = {
    **only(False, "return_hidden_states", "return_routed_experts"),
    **only(False, "return_prompt_token_ids", "return_meta_info", "return_sampling_mask"),
    **only(False, "return_input_ids_in_sglext", "return_output_ids_in_sglext", "return_entropy"),
    **only(False, "return_indexer_topk", "return_bytes", "require_reasoning", "background"),
    **only(False, "watermark", "ebnf_full_assistant"),
    **only(True, "separate_reasoning", "stream_reasoning"),
    **only([], "image_data", "video_data", "audio_data", "stop_regex", "token_ids_logprob"),
    **only({}, "custom_params", "session_params"),
    **only(False, "return_cached_tokens_details", "return_spec_tokens_details"),
    **never("token_ids_logprob_rows", "multi_item_delimiter_indices", "token_indices_to_pool"),
    **never("decision_layout", "stop_strs", "stop_regex_strs"),
    "beam_width": (1,),
    **never("input_embeds", "positional_embed_overrides", "bidir_prefix_len", "task"),
    **never("lora_path", "lora_id", "custom_logit_processor"),
}
_LLAMA_CPP: Unsupported = {
    **only(0, "mirostat", "mirostat_mode", "dynatemp_range", "dry_multiplier", "xtc_probability"),
    **only(1, "typical_p", "typ_p", "tfs_z"),
    **only(False, "return_tokens", "post_sampling_probs", "grammar_lazy", "reasoning_control"),
    **only([], "lora", "grammar_triggers", "preserved_tokens", "response_fields"),
    **only("", "generation_prompt", "reasoning_budget_message", "system_prompt"),
    **only("", "input_prefix", "input_suffix"),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "t_max_predict_ms": (-1, 0),
    "reasoning_format": ("auto", "deepseek"),
    "parse_tool_calls": (True,),
    "penalize_nl": (True,),
    **never("samplers", "chat_format", "chat_parser", "reasoning_budget_start_tag"),
    **never("reasoning_budget_end_tag", "reasoning_budget_end_tags"),
}
UNSUPPORTED = _ON_SOME_ROUTES | _OPENAI | _VLLM | _SGLANG | _LLAMA_CPP

# These are for a vendor's own accounts and storage.
_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    | {"prompt_cache_retention", "prompt_cache_options"}
)
# Each of these only tunes a feature that is refused above.
_TUNING = frozenset(
    {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "adaptive_decay"}
    | {"dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
    | {"logprob_start_len", "return_text_in_logprobs", "truncation_side", "parallel_tool_calls"}
    | {"media_io_kwargs", "mm_processor_kwargs"}
)
# These steer another server's caches, speed and logs.
_OPERATIONAL = frozenset(
    {"prediction", "guided_decoding_backend", "spaces_between_special_tokens", "session_id"}
    | {"stream_interval", "stream_options", "log_metrics", "no_logs", "custom_labels"}
    | {"cache_prompt", "id_slot", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling"}
    | {"timings_per_token", "return_progress", "sse_ping_interval", "verbose"}
)
WITHOUT_EFFECT = _BOOKKEEPING | _TUNING | _OPERATIONAL

"""The fields of OpenAI, vLLM, SGLang and TGI that would change the answer, and that Baton does not serve.

Each table maps a field to the values that ask for nothing, or to the table of the objects within it.
"""

import re
from collections.abc import Mapping
from typing import TypeAlias

from msgspec import Raw
from msgspec.json import Decoder, decode, encode

from baton_runtime.api.errors import invalid

UnsupportedFields: TypeAlias = Mapping[str, "tuple[object, ...] | UnsupportedFields"]

_MAX_NEUTRAL_BYTES = 1024  # a longer value is not worth building
_OBJECT, _ARRAY = Decoder(dict[str, Raw]), Decoder(list[Raw])
_OPENS_OBJECT, _OPENS_OBJECTS = re.compile(rb"\{"), re.compile(rb"\[\s*\{")


def _all(names: str, *neutral: object) -> UnsupportedFields:
    return dict.fromkeys(names.split(), neutral)


_ANY_PROMPT: UnsupportedFields = {
    **_all("truncate_prompt_tokens input_ids prompt_embeds"),
    **_all("lora_path adapter_id", "", [], [None]),
    **_all("mm_processor_kwargs media_io_kwargs images_config video_config", {}),
    "truncate": (False,),
}

_GRAMMARS = "guided_json guided_regex guided_choice guided_grammar json_schema ebnf grammar structural_tag"
_GENERATING: UnsupportedFields = {
    **_ANY_PROMPT,
    # What is sampled
    **_all(_GRAMMARS),
    **_all("guided_whitespace_pattern custom_logit_processor sampling_seed"),
    **_all("structured_outputs custom_params vllm_xargs sampling_params parameters", {}),
    **_all("allowed_token_ids bad_words logits_processors", []),
    **_all("best_of typical_p", 1),
    **_all("use_beam_search watermarking", False),
    "watermark": (False, {}, {"enabled": False}),
    "thinking_token_budget": (-1,),
    # Where it ends
    **_all("include_stop_str_in_output no_stop_trim", False),
    **_all("stop_regex stop_sequences", [], ""),
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "repetition_detection": ({},),
    # What else comes back
    **_all("prompt_logprobs logprob_token_ids"),
    **_all("return_token_ids return_prompt_token_ids return_tokens_as_token_ids return_prompt_text", False),
    **_all("return_input_ids_in_sglext return_output_ids_in_sglext return_full_text", False),
    **_all("return_hidden_states return_routed_experts return_sampling_mask return_meta_info", False),
    **_all("return_cached_tokens_details return_spec_tokens_details", False),
    **_all("return_flat_raw_output_top_logprobs decoder_input_details", False),
    "top_n_tokens": (0,),
    "sampling_logprobs_mode": ("selected",),
    # State that a server would keep
    **_all("session_params kv_transfer_params ec_transfer_params", {}),
    "prompt_cache_options": {"prewarm": (False,)},
}

_PATCHES = _all("max_dynamic_patch min_dynamic_patch")
_MESSAGE: UnsupportedFields = {
    "tools": ([],),
    "task": (),
    **_all("prefix partial", False),
    "content": {"modalities": ("image",), "file_id": (), "image_url": _PATCHES},
}
_CHAT_PROMPT: UnsupportedFields = {
    **_PATCHES,
    **_all("chat_template task"),
    **_all("functions documents", []),
    **_all("tool_prompt guideline", ""),
    "continue_final_message": (False,),
}
_CHAT_BODY: UnsupportedFields = {
    "messages": _MESSAGE,
    "reasoning": ({},),
    "thinking": {"budget_tokens": (), "clear_thinking": ()},
    "tools": {
        **_all("parameters"),
        "defer_loading": (False,),
        "function": {**_all("arguments input_schema"), "defer_loading": (False,)},
    },
}
_ANSWERING: UnsupportedFields = {
    **_GENERATING,
    **_CHAT_PROMPT,
    **_all("audio web_search_options moderation"),
    **_all("store echo add_special_tokens", False),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "add_generation_prompt": (True,),
}
_FORMAT: UnsupportedFields = {"response_format": _all("schema value", {})}

COMPLETIONS: UnsupportedFields = {**_GENERATING, **_FORMAT, "suffix": ("",)}
CHATS: UnsupportedFields = {**_ANSWERING, **_CHAT_BODY, **_FORMAT}
TOKENIZE: UnsupportedFields = {**_ANY_PROMPT, **_CHAT_PROMPT, **_CHAT_BODY, "return_token_strs": (False,)}
EMBEDDINGS: UnsupportedFields = {
    **_ANY_PROMPT,
    **_all("embed_overrides embed_override_token_id prompt_name"),
    **_all("normalize use_activation", True),
    "embed_dtype": ("float32",),
    "endianness": ("little", "native"),
}
RESPONSES: UnsupportedFields = {
    **_ANSWERING,
    **_all("previous_response_id previous_response conversation prompt"),
    **_all("context_management previous_input_messages", []),
    **_all("background enable_response_messages", False),
    **_all("include_reasoning separate_reasoning", True),
    "thinking": (),
    "background_options": {"completion_window": ("soonest",), "continuation_id": ()},
    "truncation": ("disabled",),
    "image": {"context_compression": ("auto", "disabled")},
    "input": {**_MESSAGE, **_all("encrypted_content namespace", ""), "tool_calls": ([],)},
    "reasoning": {
        **_all("generate_summary context", "auto"),
        **_all("enabled max_tokens reasoning_effort"),
        "mode": ("standard",),
        "experimental": ({},),
    },
    "text": {"format": _all("json_schema value", {})},
    "tools": {
        **_all("output_schema input_schema"),
        **_all("defer_loading async", False),
        "allowed_callers": (["direct"],),
    },
    # A chat's, which code that is moved to this route would lose without a word.
    **_all("max_tokens max_completion_tokens reasoning_effort response_format regex"),
    **_all("stop stop_token_ids", []),
    **_all("n repetition_penalty", 1),
    **_all("min_tokens min_p", 0),
    "logit_bias": ({},),
    "logprobs": (False,),
    "skip_special_tokens": (True,),
}

# By a field's path without its indices.
_INSTEAD = {
    **dict.fromkeys([*_GRAMMARS.split(), "structured_outputs"], "ask for the answer's format as OpenAI does"),
    **dict.fromkeys(["lora_path", "adapter_id"], "name the adapter in `model`"),
    **dict.fromkeys(["thinking", "reasoning"], "set `enable_thinking`"),
    **dict.fromkeys(["tools.parameters", "tools.function.arguments"], "use `function.parameters`"),
    **dict.fromkeys(
        ["response_format.schema", "response_format.value"],
        'send `{"type": "json_schema", "json_schema": {"schema": ...}}`',
    ),
}


def refuse_unsupported(
    fields: dict[str, Raw], table: UnsupportedFields, path: tuple[str | int, ...] = ()
) -> None:
    """Of several, the first is named. A value of the wrong type is left to the request's own decoder."""
    for name, given in fields.items():
        entry = table.get(name)
        if isinstance(entry, tuple):
            _require_neutral((*path, name), given, entry)
        elif entry:
            _look_into(given, entry, (*path, name))


def _look_into(given: Raw, table: UnsupportedFields, path: tuple[str | int, ...]) -> None:
    if _OPENS_OBJECT.match(given):
        refuse_unsupported(_OBJECT.decode(given), table, path)
    elif _OPENS_OBJECTS.match(given):
        for index, item in enumerate(_ARRAY.decode(given)):
            if _OPENS_OBJECT.match(item):
                refuse_unsupported(_OBJECT.decode(item), table, (*path, index))


def _require_neutral(path: tuple[str | int, ...], given: Raw, neutral: tuple[object, ...]) -> None:
    if len(given) <= _MAX_NEUTRAL_BYTES and decode(given) in (None, *neutral):
        return
    param = "".join(f".{step}" if isinstance(step, str) else f"[{step}]" for step in path)[1:]
    choices = "".join(f" or set it to {encode(choice).decode()}" for choice in neutral[:1])
    advice = _INSTEAD.get(".".join(step for step in path if isinstance(step, str)), f"leave it out{choices}")
    raise invalid(param, f"`{param}` is not supported; {advice}", "unsupported_parameter")

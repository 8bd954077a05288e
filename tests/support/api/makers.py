"""Models with their makers' chat templates, and a small vocabulary that has each maker's control tokens."""

# ruff: noqa: RUF001
import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from baton_runtime.api.model import ModelFrontend
from baton_runtime.checkpoint.deepseek_template import DEEPSEEK_V32_TEMPLATE
from baton_runtime.protocol.worker_info import TokenizerFiles
from tests.support.api.chat_formats import tokenizer_with

TEMPLATES = Path(__file__).parents[2] / "fixtures" / "chat_templates"


class Maker(NamedTuple):
    tool_format: str
    reasoning_format: str
    tokens: str


_THINK = "<think> </think>"
_QWEN = f"<|im_start|> <|im_end|> <tool_call> </tool_call> <tool_response> </tool_response> {_THINK}"
_GLM = (
    "<|system|> <|user|> <|assistant|> <|observation|> <tool_call> </tool_call> <arg_key> </arg_key> "
    f"<arg_value> </arg_value> <tool_response> </tool_response> {_THINK}"
)
_NEMO = (
    "<s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
)
_MISTRAL = f"{_NEMO} [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [ARGS] [CALL_ID] [THINK] [/THINK]"
MAKERS = {
    "qwen3-coder": Maker("qwen3_coder", "none", _QWEN),
    "qwen3.5": Maker("qwen3_coder", "qwen3", _QWEN),
    "qwen3.8": Maker("qwen3_coder", "qwen3", _QWEN),
    "nemotron-3-nano": Maker("qwen3_coder", "qwen3", _QWEN),
    "glm-4.7": Maker("glm47", "qwen3", _GLM),
    "glm-5": Maker("glm47", "qwen3", _GLM),
    "minimax-m2": Maker(
        "minimax-m2", "qwen3", f"]~b] [e~[ <minimax:tool_call> </minimax:tool_call> {_THINK}"
    ),
    "deepseek-v3.2": Maker(
        "deepseekv32", "qwen3", f"<｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜> ｜DSML｜ {_THINK}"
    ),
    "kimi-k2": Maker(
        "kimi_k2",
        "none",
        "<|im_user|> <|im_system|> <|im_middle|> <|im_end|> <|tool_calls_section_begin|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|> <|tool_calls_section_end|>",
    ),
    "mistral-nemo": Maker("mistral", "none", _NEMO),
    "ministral-3-reasoning": Maker("mistral", "mistral", _MISTRAL),
    "mistral-medium-3.5": Maker("mistral", "mistral", _MISTRAL),
    "gemma-4": Maker(
        "gemma4",
        "gemma4",
        "<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> "
        '<|"|>',
    ),
    "llama-4": Maker(
        "llama4", "none", "<|header_start|> <|header_end|> <|eot|> <|python_start|> <|python_end|>"
    ),
    "phi-4-mini": Maker(
        "phi4", "none", "<|system|> <|user|> <|end|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>"
    ),
    "gpt-oss": Maker(
        "gpt-oss", "gpt-oss", "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"
    ),
}


@cache
def maker_model(name, kind="special") -> ModelFrontend:
    template = DEEPSEEK_V32_TEMPLATE if name == "deepseek-v3.2" else (TEMPLATES / f"{name}.jinja").read_text()
    tokenizer = tokenizer_with(tuple(MAKERS[name].tokens.split()), kind)
    config = json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
    return ModelFrontend(TokenizerFiles(tokenizer.to_str(), config, "{}", template, (0,)), 400)

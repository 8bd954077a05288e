"""`/v1/chat/completions`, up to the workers."""

from functools import partial
from typing import Any

from baton_runtime.api.chat.control_tokens import Quoter
from baton_runtime.api.chat.conversation import plain_messages
from baton_runtime.api.endpoint import Plan, Served
from baton_runtime.api.errors import invalid
from baton_runtime.api.images.prompt import illustrate
from baton_runtime.api.model import Model
from baton_runtime.api.openai.chat_choice import ChatChoice
from baton_runtime.api.openai.chat_reply import ChatReply
from baton_runtime.api.openai.choices import Choice
from baton_runtime.api.openai.constraints import wanted_by
from baton_runtime.api.openai.requests import ChatRequest
from baton_runtime.api.openai.sampling import sampling_params
from baton_runtime.api.parsers import Turn


def plan_chat(request: ChatRequest, served: Served) -> Plan:
    choices = chat_choices(request, served)
    return Plan(choices, ChatReply(served.name, request.include_usage, len(choices)))


def chat_choices(request: ChatRequest, served: Served) -> list[Choice]:
    """For any route whose requests can be put as a chat."""
    model = served.model
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true")
    turn = chat_turn(request, model)
    for name in ("include_reasoning", "separate_reasoning"):
        if turn.may_think and getattr(request, name) is False:
            message = f"`{name}` cannot be false while the model may think; leave it out"
            raise invalid(name, message, "unsupported_parameter")
    longest = max(served.context_lengths)
    tokenize = partial(model.prompt, param="messages", context_length=longest, add_special_tokens=False)
    prompt, images = illustrate(turn.prompt, request.messages, served, longest, tokenize, request.n or 1)
    top = (request.top_logprobs or 0) if request.logprobs else None
    (each,) = sampling_params(request, served, [prompt], grammar=turn.grammar, top_logprobs=top)
    choices: list[Choice] = [ChatChoice(n, prompt, own, request, model, turn) for n, own in enumerate(each)]
    for choice in choices:
        choice.images = images
    return choices


def chat_turn(request: ChatRequest, model: Model) -> Turn:
    variables = _thinking_variables(request, model) | (request.chat_template_kwargs or {})
    quoter = Quoter(model.controls)
    render = partial(model.template.render, kwargs=quoter.data(variables))
    messages = plain_messages(request.messages, sees=model.image_rules is not None)
    return model.formats.turn(list(map(quoter.message, messages)), render, wanted_by(request), quoter.data)


def _switch(request: ChatRequest) -> tuple[str, bool | None]:
    """The field that turns thinking on or off, and what it says."""
    if (given := request.thinking) is None:
        return "enable_thinking", request.enable_thinking
    wanted = given if isinstance(given, bool) else given.type == "enabled"
    if request.enable_thinking not in (None, wanted):
        raise invalid("thinking", "`thinking` contradicts `enable_thinking`; leave one out")
    return "thinking", wanted


def _thinking_variables(request: ChatRequest, model: Model) -> dict[str, Any]:
    """Most templates that let a model think know only on and off."""
    effort, (switch, wanted), reads = request.reasoning_effort, _switch(request), model.template.reads
    if effort is not None:
        if wanted is (effort == "none"):
            raise invalid("reasoning_effort", f"`reasoning_effort` contradicts `{switch}`; leave one out")
        wanted = effort != "none"
    elif wanted is None:
        return {}
    thinks = model.formats.reasoning_format != "none"
    variables: dict[str, Any] = dict.fromkeys(
        reads & {"enable_thinking", "thinking"} if thinks else (), wanted
    )
    if effort and "reasoning_effort" in reads:
        variables["reasoning_effort"] = effort
    if not variables and wanted != thinks:
        fact = "always thinks" if thinks else "does not think"
        param, value = ("reasoning_effort", repr(effort)) if effort else (switch, str(wanted).lower())
        message = f"`{param}` cannot be {value}, since this model {fact}; leave it out"
        raise invalid(param, message, "unsupported_value")
    return variables

"""The plan of a `/v1/chat/completions` request: its prompt and its choices."""

from functools import partial
from typing import Any

from baton_runtime.api.chat.continuation import check_continuable, render_continued
from baton_runtime.api.chat.control_tokens import ControlTokenEscaper
from baton_runtime.api.chat.conversation import template_messages
from baton_runtime.api.chat.effort import names_effort, nearest_effort
from baton_runtime.api.chat.outline import ChatOutline
from baton_runtime.api.endpoint import RequestPlan, ServedModel
from baton_runtime.api.errors import invalid
from baton_runtime.api.images.prompt import expand_images
from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.openai.chat_choice import ChatChoice
from baton_runtime.api.openai.chat_reply import ChatReply
from baton_runtime.api.openai.choices import RequestChoice
from baton_runtime.api.openai.constraints import output_constraints
from baton_runtime.api.openai.requests import ChatRequest
from baton_runtime.api.openai.sampling import sampling_params
from baton_runtime.api.parsers import RenderedChat


def plan_chat(request: ChatRequest, served: ServedModel) -> RequestPlan:
    choices = chat_choices(request, served)
    prompt_ids = choices[0].prompt if request.return_token_ids else None
    return RequestPlan(choices, ChatReply(served.name, request.include_usage, len(choices), prompt_ids))


def chat_choices(
    request: ChatRequest, served: ServedModel, thinking_tokens: int | None = None
) -> list[RequestChoice]:
    """For any route whose requests can be put as a chat. `thinking_tokens` cannot go with logprobs."""
    model = served.model
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "`top_logprobs` needs `logprobs` to be true")
    chat = render_chat(request, model)
    for name in ("include_reasoning", "separate_reasoning"):
        if chat.may_reason and getattr(request, name) is False:
            advice = "set `enable_thinking` to false, or leave it out and pass over `reasoning_content`"
            message = f"`{name}` cannot be false while the model may think; {advice}"
            raise invalid(name, message, "unsupported_parameter")
    longest = max(served.context_lengths)
    tokenize = partial(
        model.prompt, param="messages", context_length=longest, add_special_tokens=False, scope=served.scope
    )
    prompt, images = expand_images(chat.prompt, request.messages, served, longest, tokenize, request.n or 1)
    top = (request.top_logprobs or 0) if request.logprobs else None
    (each,) = sampling_params(request, served, [prompt], grammar=chat.grammar, top_logprobs=top)
    choices: list[RequestChoice] = [
        ChatChoice(n, prompt, images, own, request, model, chat, thinking_tokens)
        for n, own in enumerate(each)
    ]
    choices[0].outline = ChatOutline.of(request)
    return choices


def render_chat(request: ChatRequest, model: ModelFrontend) -> RenderedChat:
    variables = _reasoning_variables(request, model) | (request.chat_template_kwargs or {})
    if request.add_generation_prompt is False:
        variables = {"add_generation_prompt": False} | variables
    escaper = ControlTokenEscaper(model.controls)
    render = partial(model.template.render, kwargs=escaper.data(variables))
    messages = template_messages(request.messages, takes_images=model.image_rules is not None)
    prefill = ""
    if request.continue_final_message:
        if request.add_generation_prompt:
            fact = (
                "`add_generation_prompt` starts a new message, so it cannot go with `continue_final_message`"
            )
            raise invalid("add_generation_prompt", f"{fact}; set it to false")
        check_continuable(request.messages[-1])
        render, prefill = (
            partial(render_continued, model.template, **render.keywords),
            messages[-1]["content"],
        )
    return model.formats.render_chat(
        list(map(escaper.message, messages)), render, output_constraints(request), escaper.data, prefill
    )


def _switch(request: ChatRequest) -> tuple[str, bool | None]:
    """The field that turns thinking on or off, and what it says."""
    if (given := request.thinking) is None:
        return "enable_thinking", request.enable_thinking
    enabled = given if isinstance(given, bool) else given.type == "enabled"
    if request.enable_thinking not in (None, enabled):
        raise invalid("thinking", "`thinking` contradicts `enable_thinking`; leave one out")
    return "thinking", enabled


def _reasoning_variables(request: ChatRequest, model: ModelFrontend) -> dict[str, Any]:
    """Most templates that let a model think know only on and off."""
    effort, (switch, enabled), reads = request.reasoning_effort, _switch(request), model.template.reads
    if effort is not None:
        if enabled is (effort == "none"):
            raise invalid("reasoning_effort", f"`reasoning_effort` contradicts `{switch}`; leave one out")
        enabled = effort != "none"
    elif enabled is None:
        return {}
    thinks = model.formats.reasoning_format != "none"
    variables: dict[str, Any] = dict.fromkeys(
        reads & {"enable_thinking", "thinking"} if thinks else (), enabled
    )
    if thinks and not (effort or variables) and names_effort(model.template, "none"):  # its only switch
        effort = "medium" if enabled else "none"
    if effort and "reasoning_effort" in reads:
        variables["reasoning_effort"] = nearest_effort(model.template, effort) or effort
    if not variables and enabled != thinks:
        fact = "always thinks" if thinks else "does not think"
        param, value = ("reasoning_effort", repr(effort)) if effort else (switch, str(enabled).lower())
        message = f"`{param}` cannot be {value}, since this model {fact}; leave it out"
        raise invalid(param, message, "unsupported_value")
    return variables

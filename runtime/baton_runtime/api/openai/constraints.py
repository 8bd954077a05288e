"""What a request's fields ask of the form of its answer."""

from baton_runtime.api import parsers
from baton_runtime.api.errors import invalid
from baton_runtime.api.openai.requests import (
    ChatRequest,
    GenerationRequest,
    NamedSchema,
    NamedTool,
    SomeTools,
)
from baton_runtime.api.parsers import Named, Regex, Schema, Wanted


def answer_format(request: GenerationRequest) -> Schema | Regex | None:
    given = request.response_format
    named = (given and given.json_schema) or NamedSchema()
    kind, param = given.type if given else "text", "response_format.json_schema.schema"
    if named.schema and kind != "json_schema":
        raise invalid(param, f"`{param}` needs a format whose `type` is 'json_schema', not {kind!r}")
    if kind == "text":
        return None if request.regex is None else Regex(request.regex)
    if request.regex is not None:
        raise invalid("regex", "`regex` and `response_format` exclude each other")
    if kind == "json_object":
        return Schema({"type": "object"})
    if named.schema is None:
        param = param if given and given.json_schema else "response_format.json_schema"
        raise invalid(param, f"`{param}` is required", "missing_required_parameter")
    return Schema(named.schema or {"type": "object"}, param, lenient=named.strict is False)


def wanted_by(request: ChatRequest) -> Wanted:
    functions = [tool.function for tool in request.tools or []]
    tools = [parsers.Tool(one.name, one.description, one.parameters, bool(one.strict)) for one in functions]
    choice = request.tool_choice or "auto"
    if isinstance(choice, SomeTools):
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        if unknown := allowed - {tool.name for tool in tools}:
            message = f"`tool_choice` allows {min(unknown)[:140]!r}, which is not among `tools`"
            raise invalid("tool_choice", message)
        tools, choice = [tool for tool in tools if tool.name in allowed], choice.allowed_tools.mode
    return Wanted(
        tools,
        Named(choice.function.name) if isinstance(choice, NamedTool) else choice,
        request.parallel_tool_calls is not False,
        answer_format(request),
    )

"""What a request's fields ask of the form of its answer."""

from baton_runtime.api import formats
from baton_runtime.api.errors import invalid
from baton_runtime.api.formats import Named, Regex, Schema, Wanted
from baton_runtime.api.requests import ChatRequest, GenerationRequest, NamedTool, SomeTools


def answer_format(request: GenerationRequest) -> Schema | Regex | None:
    given = request.response_format
    if given is None or given.type == "text":
        return None if request.regex is None else Regex(request.regex)
    if request.regex is not None:
        raise invalid("regex", "`regex` and `response_format` exclude each other")
    if given.type == "json_object":
        return Schema({"type": "object"})
    param = "response_format.json_schema"
    if given.json_schema is None:
        raise invalid(param, f"`{param}` is required", "missing_required_parameter")
    schema = given.json_schema.schema
    return Schema(schema or {"type": "object"}, f"{param}.schema", lenient=given.json_schema.strict is False)


def wanted_by(request: ChatRequest) -> Wanted:
    functions = [tool.function for tool in request.tools or []]
    tools = [formats.Tool(one.name, one.description, one.parameters, bool(one.strict)) for one in functions]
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

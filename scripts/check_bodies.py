"""Checks request bodies against the types of the providers' official SDKs.

Each line of the input is `[PROTOCOL, BODY]`. A field that the SDK doesn't have is an error.
"""

import json
import sys
import typing
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, get_args, get_origin

from anthropic.types.message_create_params import MessageCreateParamsStreaming
from google.genai import types as gemini
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict


class GeminiBody(BaseModel, extra="forbid"):
    """The SDK has a type for each field, and none for the whole."""

    contents: list[gemini.Content]
    systemInstruction: gemini.Content | None = None
    generationConfig: gemini.GenerationConfig | None = None
    tools: list[gemini.Tool] | None = None
    toolConfig: gemini.ToolConfig | None = None


def is_required(field: object) -> bool:
    origin: object = get_origin(field)
    return origin is Required


def problems(value: object, kind: Any, path: str) -> list[str]:
    """Pydantic would pass over unknown fields of these types, and not look into an `Iterable`."""
    origin: object = get_origin(kind)
    inner = get_args(kind)
    if hasattr(kind, "__value__"):
        return problems(value, kind.__value__, path)
    if origin in (Annotated, Required, NotRequired):
        return problems(value, inner[0], path)
    if origin in (typing.Union, UnionType):
        # The form that fits deepest explains best.
        each = [problems(value, form, path) for form in inner]
        return min(
            each,
            key=lambda found: (
                bool(found),
                -max((it.count(".") for it in found), default=0),
                len(found),
            ),
        )
    if is_typeddict(kind) and isinstance(value, dict):
        fields = get_type_hints(kind, include_extras=True)
        needed = [name for name, it in fields.items() if is_required(it)]
        found = [f"{path}.{name} is missing" for name in needed if name not in value]
        for name, item in value.items():
            at = f"{path}.{name}"
            found += problems(item, fields[name], at) if name in fields else [f"{at} is unknown"]
        return found
    if isinstance(origin, type) and issubclass(origin, Mapping):
        fits = isinstance(value, dict)
    elif isinstance(origin, type) and issubclass(origin, Iterable) and isinstance(value, list):
        return [
            it for at, item in enumerate(value) for it in problems(item, inner[0], f"{path}.{at}")
        ]
    elif origin is Literal:
        fits = value in inner
    else:
        fits = kind is object or kind in (str, int, float, bool, NoneType) and type(value) is kind
    return [] if fits else [f"{path} is not {kind}"]


def main() -> int:
    bodies = {
        "ChatCompletions": CompletionCreateParamsStreaming,
        "Responses": ResponseCreateParamsStreaming,
        "Anthropic": MessageCreateParamsStreaming,
    }
    found: list[str] = []
    for protocol, body in map(json.loads, sys.stdin.readlines()):
        if protocol == "Gemini":
            GeminiBody.model_validate_json(json.dumps(body))
        else:
            found += problems(body, bodies[protocol], protocol)
    sys.stderr.writelines(f"{problem[:200]}\n" for problem in sorted(set(found)))
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())

"""Chats as people store them, and as a chat template takes them."""

import ast
import json
import re
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

_ROLES = {name: name for name in ("system", "user", "assistant", "tool")} | {"human": "user"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function_response"), "tool")
_SPEAKER = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLES)})["']""", re.IGNORECASE)
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")


class ChatWithTools(list):
    """A prompt that carries its row's tools to the chat template, to which TRL hands nothing else of the row."""

    tools: list[dict[str, Any]]


def turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def is_written_chat(cell: Any) -> bool:
    """Whether `cell` is text that spells out a list of messages, as a CSV file has to."""
    return isinstance(cell, str) and bool(_LIST_OF_OBJECTS.match(cell) and _SPEAKER.search(cell))


def read_chat(cell: Any, place: str) -> list[Message]:
    """Messages with a `role` and a `content`, from those, from ShareGPT's, or from either written as text."""
    messages = _parsed(cell, place) if is_written_chat(cell) else cell
    messages = [messages] if isinstance(messages, dict) else messages
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"{place} has {cell!r:.200} where a list of messages is needed.")
    return [_message(message, place) for message in messages]


def read_tools(cell: Any, place: str) -> list[dict[str, Any]] | None:
    """The JSON schemas in a `tools` cell. A column of that name which holds anything else is not about the chat."""
    if isinstance(cell, str) and _LIST_OF_OBJECTS.match(cell):
        return _parsed(cell, place)
    is_schemas = isinstance(cell, list) and cell and all(isinstance(tool, dict) for tool in cell)
    return _without_filling(cell) if is_schemas else None


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text.strip())  # as pandas writes a list
        except (ValueError, SyntaxError):
            raise ValueError(f"{place} has a cell that is not valid JSON ({error}): {text!r:.200}") from None


def _without_filling(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, with `None`, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_filling(x) for key, x in value.items() if x is not None or key in ("default", "const")}
    return [_without_filling(item) for item in value] if isinstance(value, list) else value


def _message(given: Any, place: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    is_sharegpt = "role" not in message
    speaker = message.pop("from" if is_sharegpt else "role", None)
    content = message.pop("content" if "content" in message else "value", "" if "tool_calls" in message else None)
    if not isinstance(speaker, str) or not isinstance(content, str | list):
        raise ValueError(f"{place} has the message {given!r:.200}. It needs a `role`, and text as its `content`.")
    role = _ROLES.get(speaker.strip().lower())
    if is_sharegpt and not role:
        raise ValueError(f"{place} has a message from {speaker!r}, which is none of {list(_ROLES)}.")
    if speaker == "function_call" and isinstance(content, str):
        calls = _parsed(content, place)
        functions = calls if isinstance(calls, list) else [calls]
        content, message["tool_calls"] = "", [{"type": "function", "function": call} for call in functions]
    return turn(role or speaker, content) | message


def is_prefill(prompt: Any) -> bool:
    """As in transformers, a prompt that ends in an assistant's message asks for the rest of that message."""
    return isinstance(prompt, list) and prompt[-1]["role"] == "assistant"


def joined(prompt: Any, completion: Any) -> Any:
    """The whole text or chat, in which a prefill and what follows it are one message."""
    if not (is_prefill(prompt) and completion[0]["role"] == "assistant"):
        return prompt + completion
    parts = [prompt[-1]["content"], completion[0].get("content") or ""]
    if type(parts[0]) is not type(parts[1]):
        parts = [[{"type": "text", "text": part}] if isinstance(part, str) else part for part in parts]
    return [*prompt[:-1], prompt[-1] | completion[0] | {"content": parts[0] + parts[1]}, *completion[1:]]


def with_tools(row: dict[str, Any], place: str = "A row") -> Any:
    """The row's prompt, which carries the row's `tools` if it is a chat."""
    prompt = row.get("prompt")
    if isinstance(prompt, list) and (tools := read_tools(row.get("tools"), place)):
        prompt = ChatWithTools(prompt)
        prompt.tools = tools
    return prompt


def template_options(prompt: list[Message]) -> dict[str, Any]:
    """The arguments by which `apply_chat_template` writes `prompt` for a model to go on from."""
    options: dict[str, Any] = {"continue_final_message" if is_prefill(prompt) else "add_generation_prompt": True}
    return options | ({"tools": prompt.tools} if isinstance(prompt, ChatWithTools) else {})

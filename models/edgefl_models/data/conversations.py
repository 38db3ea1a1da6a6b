"""A chat's messages, from a cell."""

from typing import Any, NamedTuple

from edgefl_models.data.lines import BadRow, shown
from edgefl_models.data.lists import parse_list

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
MAX_MESSAGES = 1000

_ROLES = {SYSTEM: SYSTEM, USER: USER, ASSISTANT: ASSISTANT}
_ROLES |= {"developer": SYSTEM, "human": USER, "gpt": ASSISTANT, "model": ASSISTANT}
_SHAPE = 'Write a list such as [{"role": "user", "content": "hello"}].'


class Conversation(NamedTuple):
    """The turns are the user's and the assistant's by turns, and the user's comes first."""

    turns: tuple[str, ...]
    system: str | None = None

    def responses(self) -> list[int]:
        """The places of the assistant's turns that say something."""
        return [place for place in range(1, len(self.turns), 2) if self.turns[place].strip()]

    def before(self, place: int) -> "Conversation":
        return self._replace(turns=self.turns[:place])

    def asked(self) -> "Conversation":
        """Up to the user's last turn."""
        return self if len(self.turns) % 2 else self.before(-1)


def conversation_of(cell: str) -> Conversation:
    """A text that is no list is one turn of the user's. Raises BadRow."""
    if (items := parse_list(cell)) is None:
        if cell.replace(" ", "").lstrip().startswith("[{"):
            raise BadRow("bad messages", f"the messages are not JSON. {_SHAPE}")
        return Conversation((cell,))
    if len(items) > MAX_MESSAGES:
        raise BadRow("bad messages", f"there are over {MAX_MESSAGES:,} messages. Send fewer.")
    messages = list(map(_message, items))
    system = messages.pop(0)[1] if messages and messages[0][0] == SYSTEM else None
    if not messages or any(
        role != (USER, ASSISTANT)[place % 2] for place, (role, _) in enumerate(messages)
    ):
        raise BadRow(
            "roles out of order",
            "after any system message, the user must speak first, and then the assistant and "
            "the user by turns. Join or remove the messages that break this order.",
        )
    return Conversation(tuple(content for _, content in messages), system)


def _message(item: Any) -> tuple[str, str]:
    """With the keys that OpenAI and transformers use, or those of ShareGPT."""
    if not isinstance(item, dict):
        raise BadRow("bad messages", f"a message is no object. {_SHAPE}")
    role, content = (
        str(item.get("role") or item.get("from")),
        item.get("content", item.get("value")),
    )
    if role.casefold() not in _ROLES:
        raise BadRow(
            "unknown role",
            f'a message has the role {shown(role)}. Use "system", "user" or "assistant".',
        )
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in content]
        content = "".join(map(str, parts)) if all(isinstance(p, str) for p in parts) else None
    if isinstance(content, int | float):
        content = str(content)
    if not isinstance(content, str):
        raise BadRow("bad messages", f"a message's content is not text. {_SHAPE}")
    return _ROLES[role.casefold()], content

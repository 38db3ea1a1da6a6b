"""How a conversation becomes tokens.

A published chat template is a Jinja program, and a device runs no code that it is sent. So the
gateway reduces the template to the texts that it puts between messages, and only those travel.
"""

import re
from functools import cached_property

import msgspec
from msgspec.structs import replace
from tokenizers import AddedToken

from edgefl_models.data.conversations import Conversation
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities.text.encoding import CHARACTERS_PER_TOKEN, TextEncoder
from edgefl_models.spec import ModelSpec

CHAT_FORMAT = "chat-format"


class ChatFormat(msgspec.Struct, frozen=True, kw_only=True):
    """The texts around a conversation's messages. The defaults serve a model without a template."""

    opening: str = "User: "  # of a conversation without a system message
    system: tuple[str, str] | None = ("System: ", "\nUser: ")  # before and after one, if it may be
    after_user: str = "\nAssistant: "  # where the answer to it follows
    after_assistant: str = "\nUser: "
    asking: str = "\nAssistant:"  # after the last message
    response: tuple[str, str] = (" ", "")  # before and after it, up to the marker that ends it
    trims: bool = False  # each message's outer spaces are dropped
    has_start: bool = False  # the texts hold any start token themselves

    @classmethod
    def of(cls, spec: ModelSpec) -> "ChatFormat":
        return msgspec.convert(spec.features.get(CHAT_FORMAT, {}), cls)

    def added_to(self, spec: ModelSpec) -> ModelSpec:
        value = msgspec.json.decode(msgspec.json.encode(self))
        return replace(spec, features={**spec.features, CHAT_FORMAT: value})

    def parts(self, conversation: Conversation) -> list[str]:
        """Its own texts and the messages by turns, for a conversation that ends with the user."""
        system, turns = conversation.system, [*conversation.turns]
        parts = [self.opening]
        if system is not None and self.system:
            parts = [self.system[0], self.trimmed(system), self.system[1]]
        elif system:
            turns[0] = f"{system}\n\n{turns[0]}"
        for place, turn in enumerate(turns):
            parts += [self.trimmed(turn), self.after_assistant if place % 2 else self.after_user]
        return [*parts[:-1], self.asking]

    def trimmed(self, message: str) -> str:
        return message.strip() if self.trims else message


class ChatEncoder:
    """Reads a format's markers as special tokens, and the same text in a message as plain text.

    It takes `encoder` over. Each marker gets a stand-in that no message can spell, so that the
    whole conversation is tokenized at once, as transformers does it.
    """

    def __init__(self, encoder: TextEncoder, form: ChatFormat) -> None:
        self.encoder, self.form = encoder, form
        tokenizer, own_texts = encoder.tokenizer, msgspec.json.encode(form).decode()
        self._stand_ins: dict[str, str] = {}
        self._real_ids: dict[int, int] = {}
        for real, token in sorted(tokenizer.get_added_tokens_decoder().items()):
            if token.special and msgspec.json.encode(token.content).decode()[1:-1] in own_texts:
                self._stand_ins[token.content] = name = f"\0{real}\0"
                strips = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                tokenizer.add_tokens([AddedToken(name, normalized=False, **strips)])
                self._real_ids[encoder.pieces(name).ids[-1]] = real
        tokenizer.encode_special_tokens = True
        longest_first = sorted(self._stand_ins, key=len, reverse=True)
        self._markers = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def end(self) -> int:
        """The token that a response is taught to end with."""
        last = self._ids([self.form.response[1]])[-1:]
        return next((t for t in last if t in self._real_ids.values()), self.encoder.ends[0])

    def prompt(self, conversation: Conversation, room: int | None = None) -> list[int]:
        """What does not fit is dropped: the oldest turns, then the ends of the longer messages."""
        if room is None:
            start = () if self.form.has_start else self.encoder.special.start
            return [*start, *self._ids(self.form.parts(conversation))]
        most = room * CHARACTERS_PER_TOKEN
        system = conversation.system and conversation.system[:most]
        *earlier, last = (turn[:most] for turn in conversation.turns[-2 * room - 1 :])
        if len(ids := self.prompt(Conversation((*earlier, last), system))) <= room:
            return ids
        if len(ids := self.prompt(Conversation((last,), system))) > room:
            return self._shortened(last, system, room)
        for first in range(len(earlier) - 2, -1, -2):
            if len(longer := self.prompt(Conversation((*earlier[first:], last), system))) > room:
                break
            ids = longer
        return ids

    def _shortened(self, last: str, system: str | None, room: int) -> list[int]:
        def cut(size: int) -> list[int]:
            return self.prompt(Conversation((last[:size],), system and system[:size]))

        low, high = 0, max(len(last), len(system or ""))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if len(cut(middle)) <= room else (low, middle - 1)
        return cut(low)[-room:]

    def response(self, text: str, limit: int | None = None) -> list[int]:
        """With its end token, unless that is past the limit."""
        text = self.form.trimmed(text[: limit and limit * CHARACTERS_PER_TOKEN])
        before, after = self.form.response
        asking = self._ids([self.form.asking])
        # Alone, some tokenizers would put a space before it.
        ids = self._ids([self.form.asking + before, text, after])
        ids = (
            ids[len(asking) :] if ids[: len(asking)] == asking else self._ids([before, text, after])
        )
        return [*ids, *([] if ids[-1:] == [self.end] else [self.end])][:limit]

    def decode(self, ids: list[int]) -> str:
        return self.encoder.decode([each for each in ids if each not in self._real_ids]).strip()

    def check_room(self, max_tokens: int) -> None:
        if (needed := len(self.prompt(Conversation(("",)))) + 8) > max_tokens:
            raise EdgeflError(
                f"data.max_tokens is {max_tokens}, which leaves too little beside the tokens "
                f"that frame a chat for this model. Raise it to {needed} or more."
            )

    def _ids(self, parts: list[str]) -> list[int]:
        """`parts` are the format's own texts and messages, by turns."""
        text = "".join(
            part.replace("\0", "") if place % 2 else self._markers.sub(self._stand_in, part)
            for place, part in enumerate(parts)
        )
        return [self._real_ids.get(each, each) for each in self.encoder.pieces(text).ids]

    def _stand_in(self, marker: re.Match[str]) -> str:
        return self._stand_ins[marker[0]]

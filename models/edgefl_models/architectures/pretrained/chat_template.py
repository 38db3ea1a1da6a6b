"""Reduces a model's chat template to plain texts. Only the gateway runs it, in Jinja's sandbox."""

import re
from contextlib import suppress
from itertools import cycle

from msgspec.structs import replace

from edgefl_models.architectures.pretrained.published import PublishedModel
from edgefl_models.data.conversations import ASSISTANT, SYSTEM, USER, Conversation
from edgefl_models.errors import EdgeflError
from edgefl_models.modalities.text.chat_format import ChatEncoder, ChatFormat
from edgefl_models.modalities.text.encoding import TextEncoder

_HOLE = "EDGEFLMESSAGE"
# Some templates tell the model today's date, but a job's prompts must not change from day to day.
_CLOCK = "{% macro strftime_now(form) %}26 Jul 2024{% endmacro %}"
_TURNS = ("Is the pump on?", 'No, it\'s "off".', "Why:\n\n4.5 kg, Zoë", "Rain.", " And now? \n")
_SYSTEM = "Answer in a few words."


class _Irreducible(Exception):
    """A template refuses a conversation, or does not write each message once and as it is."""


def chat_format(published: PublishedModel, encoder: TextEncoder) -> ChatFormat:
    """It is refused unless it gives the tokens that transformers gives. It takes `encoder` over."""
    if not published.tokenizer.chat_template:
        return ChatFormat()
    try:
        chats = ChatEncoder(encoder, form := _reduced(published))
        conversations = [Conversation(_TURNS[:count]) for count in (1, 3, 5)]
        conversations += [each._replace(system=_SYSTEM) for each in conversations if form.system]
        for each in conversations:
            text = _rendered(published, each)
            if chats.prompt(each) != published.tokenizer(text, add_special_tokens=False).input_ids:
                raise _Irreducible(f"{len(each.turns)} message(s) get other tokens")
    except _Irreducible as reason:
        raise EdgeflError(
            f"{published.name} has a chat template that does more than put fixed texts between "
            f"messages ({reason}). Save the model with a plainer one, or choose another."
        ) from reason
    return form


def _reduced(published: PublishedModel) -> ChatFormat:
    opening, asking = _between(published, 1)
    _, after_user, after_assistant, _ = _between(published, 3)
    _, answering, closing = _between(published, 2)
    markers = [str(t) for t in published.tokenizer.added_tokens_decoder.values() if t.special]
    end = re.search("|".join(map(re.escape, markers)) or "(?!)", closing)
    before = answering[len(asking) :] if answering.startswith(asking) else ""
    form = ChatFormat(
        opening=opening,
        system=None,
        after_user=after_user,
        after_assistant=after_assistant,
        asking=asking,
        response=(before, closing[: end.end()] if end else ""),
        trims=f"\t{_HOLE}\t" not in _rendered(published, Conversation((f"\t{_HOLE}\t",))),
        has_start=True,
    )
    with suppress(_Irreducible):  # then a system message joins the user's first
        first, second, *rest = _between(published, 3, _HOLE)
        if rest == [after_user, after_assistant, asking] and _between(published, 1, _HOLE)[:2] == [
            first,
            second,
        ]:
            form = replace(form, system=(first, second))
    return form


def _between(published: PublishedModel, turns: int, system: str | None = None) -> list[str]:
    texts = _rendered(published, Conversation((_HOLE,) * turns, system)).split(_HOLE)
    if len(texts) != turns + bool(system) + 1:
        raise _Irreducible("it drops, repeats or changes a message")
    return texts


def _rendered(published: PublishedModel, conversation: Conversation) -> str:
    pairs = [(SYSTEM, conversation.system)] if conversation.system else []
    pairs += zip(cycle((USER, ASSISTANT)), conversation.turns)
    try:
        return published.tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in pairs],
            chat_template=_CLOCK + published.tokenizer.get_chat_template(),
            tokenize=False,
            add_generation_prompt=len(conversation.turns) % 2 == 1,
            enable_thinking=False,
        )
    except Exception as error:  # a template may raise anything
        raise _Irreducible(f"{error!s:.200}") from error

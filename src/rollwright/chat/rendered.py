"""Tell a text that a chat template has already rendered from one that is still to become a message."""
# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

from rollwright.chat.turn_markers import END_THINK, THINK, TurnMarkers, first_marker, has_tag
from rollwright.core.errors import InputError

USUAL_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")
"""The ends of turn of ChatML, Llama 3 and Gemma, whose base models have these tokens and often no template."""

_BARRED = r"<[|｜][^<>\s]{1,40}>"
_CONTROL = rf"{_BARRED}|<(?:start|end)_of_turn>|<turn\|>|\[(?:INST|gMASK|SYSTEM_PROMPT|MODEL_SETTINGS)\]"
"""The shapes of published templates' markers. Plain XML tags are left out, since questions hold those too."""


def _role(names: str) -> str:
    """A role is named within a marker, as in `<|user|>`, or right after one, as in `<|im_start|>user`."""
    within = rf"<[|｜][^<>\s]{{0,20}}(?:{names})[^<>\s]{{0,20}}>"
    after = rf"(?:{_BARRED}|<(?:start_of_turn|end_of_utterance)>\n?)(?:{names})(?=[\r\n<:]|\s*\Z)"
    return f"(?i:{within}|{after})"


_ANY_START = re.compile(rf"\s*(?:<\w+>\s*)?(?:{_CONTROL})")
"""The plain tag is another model's BOS."""
_ANY_END = re.compile(rf"(?:{_CONTROL})\s*(?:{THINK}\s*)?\Z")
_ANY_USER = re.compile(rf"{_role('user')}|\[INST\]")
_ANY_ASSISTANT = re.compile(rf"{_role('assistant|model|chatbot')}|\[/INST\]")

_REMEDY = "Give the prompt as messages, or set data.raw to pass plain text on unchanged."


@dataclass(frozen=True)
class RenderedText:
    """A text is rendered if it begins with a marker that can begin a conversation, and opens an assistant's turn."""

    markers: TurnMarkers | None
    """None if the model has no template."""
    bos: str
    vocabulary: Container[str]
    template: str
    """Its source, in which markers stand that need not be tokens."""

    def matches(self, text: str) -> bool:
        """Whether it is rendered by any template, whole or in part."""
        return self._is_own(text) or _is_of_any_template(text)

    def require_usable(self, text: str) -> None:
        """Refuse a text that `matches`, unless this model can go on from it."""
        foreign = next((tag for tag in re.findall(_BARRED, text) if not self._knows(tag)), None)
        if self.markers is None:
            if foreign or not self._knows(foreign := first_marker(text)):
                raise InputError(
                    f"The prompt is already rendered by a chat template, but the model has none, and no token for "
                    f"{foreign!r}. Set model.chat_template to that template, or data.raw to pass the text on unchanged."
                )
            return
        turn = self.markers.last_turn(text)
        if foreign or (turn is None and _ANY_ASSISTANT.search(text)) or not self._is_own(text):
            raise InputError(
                f"The prompt is already rendered, but by another model's chat template: it holds "
                f"{foreign or _first_role_marker(text)!r}, and this model's template opens the assistant's turn with "
                f"{self.markers.header!r}. {_REMEDY}"
            )
        if turn is None or self.markers.is_closed(turn):
            raise InputError(
                "The prompt is already rendered by the chat template, but does not end in an open turn of the "
                f"assistant, which begins with {self.markers.header!r}. {_REMEDY}"
            )

    def ends_in_reasoning(self, text: str) -> bool:
        """Whether the assistant's turn has opened its reasoning and not closed it. A user's `<think>` opens nothing."""
        turn = self.markers.last_turn(text) if self.markers else None
        if turn is None and _is_of_any_template(text):
            turn = _ANY_ASSISTANT.split(text)[-1]
        if turn is None:
            return text.rstrip().endswith(THINK)
        return turn.rfind(THINK) > turn.rfind(END_THINK)

    def _is_own(self, text: str) -> bool:
        if self.markers is None or not self.markers.header.strip():
            return False
        if not (self._own_start.match(text) or _follows_bare_system(text)):
            return False
        closer = first_marker(self.markers.header)
        lacks_generation_prompt = has_tag(closer) and text.rstrip().endswith(closer)
        return lacks_generation_prompt or self.markers.last_turn(text) is not None

    def _knows(self, marker: str) -> bool:
        return marker in self.vocabulary or marker in self.template or marker in self._written

    @cached_property
    def _written(self) -> str:
        """A template may put a marker together, as in `'<|' + role + '|>'`, so that its source does not show it."""
        markers = self.markers
        return "".join([*markers.starts, markers.header, markers.after_earlier_answer]) if markers else ""

    @cached_property
    def _own_start(self) -> re.Pattern[str]:
        """A BOS, the template's first marker, or the one that opens a user's later turn."""
        assert self.markers is not None
        later = self.markers.after_earlier_answer.removeprefix(self.markers.after_last_answer.rstrip())
        openings = [start.removeprefix(self.bos) for start in (*self.markers.starts, later)]
        firsts = {self.bos, *map(first_marker, openings)} - {""}
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, firsts)) or '(?!)'})")


def _is_of_any_template(text: str) -> bool:
    if _follows_bare_system(text):
        return True
    user = _ANY_USER.search(text) if _ANY_START.match(text) else None
    return user is not None and bool(_ANY_ASSISTANT.search(text, user.end()) or _ANY_END.search(text, user.end()))


def _follows_bare_system(text: str) -> bool:
    """DeepSeek puts no marker before a system message, so such a text is told by how its last turn begins."""
    before, found, turn = text.rpartition("<｜Assistant｜>")
    return bool(found) and "<｜User｜>" in before and (not turn.strip() or turn.startswith((THINK, END_THINK)))


def _first_role_marker(text: str) -> str:
    found = _ANY_ASSISTANT.search(text) or _ANY_USER.search(text)
    return found[0] if found else first_marker(text)

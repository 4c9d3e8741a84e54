"""Make a rollout of a row that brings its own response, in the tokens that the policy would read and write."""

from collections.abc import Sequence
from dataclasses import replace

from rollwright.agents.messages import Refused, as_stored, read_conversation
from rollwright.agents.program import Program
from rollwright.agents.turns import History, Turn, digests_of, leaves, replies, segments
from rollwright.chat.chat import Chat
from rollwright.chat.dialogue import Dialogue, TooLong
from rollwright.chat.replies import continuation_text, encode_after, reply_text
from rollwright.chat.template import text_of
from rollwright.core.errors import InputError
from rollwright.core.prompts import Message, Prompt, Schemas, as_messages
from rollwright.core.requests import Generation
from rollwright.core.types import NOT_SAMPLED, Episode, Rollout, Segment


class Demonstrator:
    """Turns rows into rollouts: one turn as `SingleTurn` tokenizes it, and several through an agent's `History`."""

    def __init__(self, chat: Chat, program: Program | None, *, as_sampled: bool) -> None:
        self._chat, self._program, self._dialogue = chat, program, Dialogue(chat)
        self._as_sampled = as_sampled and program is not None
        self._last: tuple[Prompt, Rollout] | None = None

    def __call__(self, prompt: Prompt) -> Rollout:
        """Return the row's rollout, or raise `InputError`. The last is cached, since a row is also measured."""
        if self._last is None or self._last[0] is not prompt:
            try:
                self._last = prompt, self._demonstrate(prompt)
            except (InputError, Refused, TooLong) as error:
                too_long = f"The conversation is too long for the model: {error}."
                problem = too_long if isinstance(error, TooLong) else str(error).removeprefix(f"{prompt.id}: ")
                raise InputError(f"{prompt.id}: {problem}") from error
        return self._last[1]

    def count_tokens(self, prompt: Prompt) -> int:
        return max(len(segment.ids) for segment in self(prompt).segments)

    def length_over(self, prompt: Prompt, limit: int | None) -> int | None:
        """Do as `Chat.length_over` does, for the whole row."""
        assert prompt.response is not None
        if limit is not None and (over := self._chat.proven_over(text_of(prompt.response), limit)):
            return over
        length = self._chat.length_over(prompt, limit) or self.count_tokens(prompt)
        return length if limit is not None and length > limit else None

    def _demonstrate(self, prompt: Prompt) -> Rollout:
        assert prompt.response is not None
        given = [*prompt.messages, prompt.response]
        messages = read_conversation(_with_call_ids(given))
        taught = [index for index in range(len(given)) if _is_taught(given, index)]
        if not taught:
            raise InputError("Every message of the assistant has the weight 0.")
        if self._program is None and taught == [len(given) - 1]:
            return self._one_turn(prompt, messages[-1])
        tools = (self._program.schemas(prompt) if self._program else ()) or prompt.tools
        return self._turns(messages, taught, tools)

    def _one_turn(self, prompt: Prompt, reply: Message) -> Rollout:
        chat, before = self._chat, as_messages(prompt.turns or prompt.content)
        rendered = chat.render(prompt)
        if chat.template.source and rendered == chat.template.render(before, prompt.tools):
            text = reply_text(chat, rendered, before, reply, prompt.tools)
        else:
            text = continuation_text(chat, rendered, reply)
        written = self._written(rendered, text)
        return self._rollout(rendered, written, (chat.read(prompt, rendered).extended(written),))

    def _turns(self, messages: Sequence[Message], taught: Sequence[int], tools: Schemas) -> Rollout:
        history, digests = History(self._dialogue, as_sampled=self._as_sampled), digests_of(messages, tools)
        for index in taught:
            before, reply = messages[:index], messages[index]
            rendered = self._chat.render_messages(before, tools)
            text = reply_text(self._chat, rendered, before, reply, tools)
            turn = Turn(history.chat_input(before, tools, digests), self._written(rendered, text), reply)
            history.add_chat(turn, digests[index], text)
        ends = leaves(history.turns)
        conversations = [list(map(as_stored, end.conversation)) for end in ends]
        episode = Episode(conversations, replies(ends), {"turns": len(taught)})
        return replace(self._rollout(rendered, turn.generation, segments(ends)), episode=episode)

    def _written(self, rendered: str, text: str) -> Generation:
        ids = encode_after(self._chat, rendered, text).tolist()
        return Generation(ids, [0.0] * len(ids), [NOT_SAMPLED] * len(ids), "stop")

    def _rollout(self, rendered: str, last: Generation, made: tuple[Segment, ...]) -> Rollout:
        form, opened = self._chat.reasoning_after(rendered)
        text = self._chat.decode([token for token in last.ids if token not in self._chat.stop_ids])
        return Rollout("", made, text, "stop", opened, reasoning_format=form)


def _is_taught(messages: Sequence[Message], index: int) -> bool:
    """Whether to train a message. Not a greeting, a begun reply, or one that has OpenAI's weight of 0."""
    answers = any(each["role"] not in ("system", "assistant") for each in messages[:index])
    is_begun = index + 1 < len(messages) and messages[index + 1]["role"] == "assistant"
    return messages[index]["role"] == "assistant" and messages[index].get("weight") != 0 and answers and not is_begun


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """Many data sets pair calls and results by their order alone. An id has nine characters, as Mistral's must."""
    completed: list[Message] = []
    unanswered: list[str] = []
    for index, message in enumerate(messages):
        calls = message.get("tool_calls")
        if isinstance(calls, list) and calls and all(isinstance(call, dict) for call in calls):
            calls = [{**call, "id": call.get("id") or f"c{index:04d}n{at:03d}"} for at, call in enumerate(calls)]
            message, unanswered = {**message, "tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and not message.get("tool_call_id") and unanswered:
            message = {**message, "tool_call_id": unanswered.pop(0)}
        completed.append(message)
    return completed

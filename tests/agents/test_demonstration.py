"""A given conversation has the very tokens that an agent's rollout of it would have, under published templates."""

from dataclasses import replace

import numpy as np
import pytest

from rollwright import InputError
from rollwright.agents.config import AgentConfig
from rollwright.agents.demonstration import Demonstrator
from rollwright.agents.programs import load_program
from rollwright.core.prompts import Prompt
from tests.agents import rig

ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
QUESTION = {"role": "user", "content": "Why?"}
JSON = '{"tag": "</think>"}'


def demonstrated(chat, *messages):
    prompt = Prompt("row:1", messages[:-1], response=messages[-1])
    return Demonstrator(chat, None, as_sampled=True)(prompt)


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        ("qwen2_5", [rig.ADD, "It is 5."]),
        ("qwen3", [f"<think>\nAdd them.\n</think>\n\n{rig.ADD}", "<think>\nDone.\n</think>\n\nIt is 5."]),
    ],
)
async def test_a_conversation_with_a_tool_is_tokenized_as_the_agent_sampled_it(template, replies):
    chat = rig.chat_of(template)
    played = await rig.played(replies, chat, tools=[rig.add])
    *before, last = played.episode.conversations[-1]
    program = await load_program(AgentConfig(tools=[rig.add]))
    shown = Demonstrator(chat, program, as_sampled=True)(replace(rig.PROMPT, content=before, response=last))
    ((given,), (sampled,)) = shown.segments, played.segments
    assert np.array_equal(given.ids, sampled.ids)
    assert np.array_equal(given.mask, sampled.mask)


@pytest.mark.parametrize(
    ("template", "end", "reply", "written"),
    [
        ("qwen3", "<|im_end|>", answer("So."), "<think>\n\n</think>\n\nSo."),
        ("qwen3", "<|im_end|>", answer("So.", reasoning_content="Hm."), "<think>\nHm.\n</think>\n\nSo."),
        ("qwen3_5_think", "<|im_end|>", answer("So."), "\n</think>\n\nSo."),
        ("qwen3_5_think", "<|im_end|>", answer("<think>\nHm.\n</think>\n\nSo."), "Hm.\n</think>\n\nSo."),
        ("qwen3_5_think", "<|im_end|>", answer("So.", thinking="Hm."), "Hm.\n</think>\n\nSo."),
        ("qwen3_5_nothink", "<|im_end|>", answer("So."), "So."),
        ("qwen3", "<|im_end|>", answer(JSON), f"<think>\n\n</think>\n\n{JSON}"),
        ("qwen3_5_think", "<|im_end|>", answer(JSON, thinking="Hm."), f"Hm.\n</think>\n\n{JSON}"),
        ("qwen3_5_nothink", "<|im_end|>", answer(JSON), JSON),
        ("gptoss", "<|return|>", answer(JSON), f"<|channel|>final<|message|>{JSON}"),
        ("llama3", "<|eot_id|>", answer("So."), "So."),
        ("gemma3", "<end_of_turn>", answer("So."), "So."),
        ("gptoss", "<|return|>", answer("<think>Hm.</think>So."), f"{ANALYSIS}<|channel|>final<|message|>So."),
        ("gptoss", "<|return|>", answer("So."), "<|channel|>final<|message|>So."),
    ],
)
def test_a_reply_goes_on_from_the_generation_prompt_to_the_end_of_turn(template, end, reply, written):
    chat = rig.chat_of(template, end)
    (segment,) = demonstrated(chat, QUESTION, reply).segments
    assert chat.decode(segment.ids[~segment.mask]) == chat.render_messages([QUESTION])
    assert rig.text_of(segment, chat, trained=True) == written + end


def test_reasoning_is_refused_where_the_prompt_has_closed_it():
    with pytest.raises(InputError, match="row:1: The response has reasoning, but thinking is off"):
        demonstrated(rig.chat_of("qwen3_5_nothink"), QUESTION, answer("<think>Hm.</think>So."))


def test_reasoning_that_the_template_drops_from_the_history_is_taught_in_a_segment_of_its_own():
    chat = rig.chat_of("qwen3")
    turns = QUESTION, answer("One.", reasoning_content="Hm."), QUESTION, answer("Two.", reasoning_content="Ah.")
    first, second = demonstrated(chat, *turns).segments
    assert rig.text_of(first, trained=True) == "<think>\nHm.\n</think>\n\nOne.<|im_end|>"
    assert rig.text_of(second, trained=True) == "<think>\nAh.\n</think>\n\nTwo.<|im_end|>"
    assert chat.decode(second.ids[~second.mask]) == chat.render_messages(turns[:3])

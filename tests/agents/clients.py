"""Tool loops as one writes them against OpenAI's and Anthropic's services. Each checks replies against its types."""

import json

import anthropic
import openai

TURNS = 4


def openai_client(policy, **options):
    return openai.AsyncOpenAI(
        base_url=policy.base_url, api_key=policy.api_key, _strict_response_validation=True, **options
    )


def anthropic_client(policy, **options):
    return anthropic.AsyncAnthropic(
        base_url=policy.base_url, api_key=policy.api_key, _strict_response_validation=True, **options
    )


async def completions(prompt, policy, tool, schema, stream):
    messages, settings = prompt.messages, {"model": "any", "tools": [{"type": "function", "function": schema}]}
    async with openai_client(policy) as client:
        for _ in range(TURNS):
            if stream:
                async with client.chat.completions.stream(
                    messages=messages, stream_options={"include_usage": True}, **settings
                ) as events:
                    try:
                        answer = await events.get_final_completion()
                    except openai.LengthFinishReasonError as error:
                        answer = error.completion
            else:
                answer = await client.chat.completions.create(messages=messages, **settings)
            assert answer.usage.completion_tokens > 0
            messages.append(message := answer.choices[0].message)
            if not message.tool_calls:
                return message.content or ""
            for call in message.tool_calls:
                result = str(tool(**json.loads(call.function.arguments)))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


async def responses(prompt, policy, tool, schema, stream, chained=False):
    items, settings = prompt.messages, {"model": "any", "tools": [{"type": "function", "strict": False, **schema}]}
    async with openai_client(policy) as client:
        for _ in range(TURNS):
            if stream:
                async with client.responses.stream(input=items, **settings) as events:
                    answer = [event async for event in events][-1].response
            else:
                answer = await client.responses.create(input=items, **settings)
            if not (calls := [item for item in answer.output if item.type == "function_call"]):
                return answer.output_text
            if chained:
                items, settings["previous_response_id"] = [], answer.id
            else:
                items += answer.output
            for call in calls:
                result = str(tool(**json.loads(call.arguments)))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return ""


async def chained_responses(*arguments):
    return await responses(*arguments, chained=True)


async def messages(prompt, policy, tool, schema, stream):
    described = {"name": schema["name"], "description": schema["description"], "input_schema": schema["parameters"]}
    said, settings = prompt.messages, {"model": "any", "max_tokens": 1000, "tools": [described]}
    async with anthropic_client(policy) as client:
        for _ in range(TURNS):
            if stream:
                async with client.messages.stream(messages=said, **settings) as events:
                    answer = await events.get_final_message()
            else:
                answer = await client.messages.create(messages=said, **settings)
            if answer.stop_reason != "tool_use":
                return answer.content[-1].text
            calls = [block for block in answer.content if block.type == "tool_use"]
            results = [
                {"type": "tool_result", "tool_use_id": each.id, "content": str(tool(**each.input))} for each in calls
            ]
            said += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]
    return ""


LOOPS = [(loop, stream) for loop in (completions, responses, chained_responses, messages) for stream in (False, True)]

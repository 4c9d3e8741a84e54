async def run(prompt, policy):
    messages = prompt.messages
    draft = await policy.chat(messages, max_tokens=3)
    await policy.chat([*messages, draft.message, {"role": "user", "content": "go on"}], max_tokens=3)
    return {"score": len(draft.content) / 10}

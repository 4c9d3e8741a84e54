import asyncio


async def score(rollout, label):
    await asyncio.sleep(0)  # a reward that awaits needs no worker process
    if label == "unscored":
        return None
    return {"score": 0 if label == "flat" else sum(rollout.response_ids) / 100, "length": rollout.length}

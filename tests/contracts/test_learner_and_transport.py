import pytest
import transformers

from rollwright.core.types import Segment
from tests import tiny

ASKED = tiny.request([0, 5, 6, 7])


async def sampled(stack, seed):
    asked = tiny.request(ASKED.ids, seed)
    return Segment.of_context(asked.ids).extended(await stack.engine.generate(asked))


async def learn(stack, step):
    examples = [tiny.Example(await sampled(stack, seed), advantage) for seed, advantage in enumerate((1.0, -1.0))]
    await stack.engine.pause()
    await stack.learner.wake()
    return await stack.learner.update(tiny.batch_of(step, [examples]))


async def publish(stack, version, *, after_sleep=False):
    await stack.engine.pause()
    if after_sleep:
        await stack.engine.sleep()
    await stack.learner.sleep()
    await stack.engine.wake()
    await stack.transport.publish(version)
    await stack.engine.resume()


async def exported(stack, folder):
    await stack.learner.export(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


async def test_each_publication_brings_the_new_weights_and_compare_tells_them_from_the_old(stack, tmp_path):
    for step, after_sleep in ((1, False), (2, True)):
        old = await sampled(stack, 0)
        assert (await stack.learner.compare([old])).max_abs < 1e-4
        update = await learn(stack, step)
        assert (await stack.learner.compare([old])).max_abs > 0.05
        assert update.mismatch.tokens == 16
        assert update.mismatch.max_abs < 1e-4
        await publish(stack, step, after_sleep=after_sleep)
        generation = await stack.engine.generate(ASKED)
        assert set(generation.versions) == {step}
        assert tiny.gap(await exported(stack, tmp_path / str(step)), ASKED, generation) < 1e-4
        assert tiny.gap(stack.initial, ASKED, generation) > 0.05


async def test_a_loaded_learner_goes_on_exactly_as_the_saved_one(make_stack, tmp_path):
    first, second = make_stack(), make_stack()
    if not first.seeded:
        pytest.skip("this engine takes no seed")
    await learn(first, 1)
    await first.learner.save(tmp_path)
    await second.learner.load(tmp_path)
    for stack in (first, second):
        await publish(stack, 1)
        await learn(stack, 2)
    models = await exported(first, tmp_path / "first"), await exported(second, tmp_path / "second")
    assert tiny.same_weights(*map(tiny.weights_of, models))

from dataclasses import replace

import numpy as np

from rollwright.data.order import PromptOrder
from rollwright.rollout.buffer import Buffer
from rollwright.rollout.storage import FILE, read_buffer, write_buffer
from rollwright.types import Generation, Pixels, Prompt, Reward, Rollout, Segment


def test_unfinished_rollouts_come_back_with_their_routes_and_one_copy_of_their_images(tmp_path):
    inputs = {"pixel_values": np.arange(50_000, dtype=np.float32).reshape(500, 100).T}
    pixels = Pixels("ab" * 32, (b"file",), inputs, {"mm_token_type_ids": np.array([0, 1, 0])}, np.array([1]))
    routes = np.arange(16, dtype=np.uint8).reshape(4, 2, 2)
    generation = Generation([8, 9], [-0.1, -2.5], [0, 1], "abort", routes)
    segment = Segment.of_context(np.int32([5, 6, 7]), pixels).extended(generation)
    order, buffer = PromptOrder([[Prompt("a", "a"), Prompt("b", "b")]], 0, shuffle=False), Buffer(cursor=1, expired=[0])
    unfinished = Rollout("0.0", (segment,), "h\ud800", "abort", True)
    scored = replace(unfinished, id="0.1", finish_reason="stop", reward=Reward(0.5, {"parts": [1, None]}))
    buffer.draw(order, 3).rollouts[:2] = unfinished, scored
    write_buffer(tmp_path, buffer)

    again = read_buffer(tmp_path, order)
    (draft,) = again.drafts
    assert (again.cursor, again.expired, again.ledger, draft.prompt.id) == (2, [0], buffer.ledger, "b")
    assert [each and replace(each, segments=(segment,)) for each in draft.rollouts] == [unfinished, scored, None]
    first, second = (each.segments[0] for each in draft.rollouts[:2])
    np.testing.assert_equal(vars(first) | {"pixels": vars(first.pixels)}, vars(segment) | {"pixels": vars(pixels)})
    assert first.pixels is second.pixels
    assert (tmp_path / FILE).stat().st_size < 1.1 * inputs["pixel_values"].nbytes

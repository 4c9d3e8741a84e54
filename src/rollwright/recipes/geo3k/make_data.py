"""Generate diagrams of polygons, each with one angle to find."""

import io
import json
import math
import random

from PIL import Image, ImageDraw

_SHAPES = {3: "triangle", 4: "quadrilateral", 5: "pentagon", 6: "hexagon", 7: "heptagon", 8: "octagon"}


def files() -> dict[str, str | bytes]:
    rng = random.Random(0)
    made: dict[str, str | bytes] = {}
    rows = []
    for index in range(128):
        # Most shapes are triangles, and a few have many angles to add up: the long tail.
        (corners,) = rng.choices(list(_SHAPES), [2.0**-sides for sides in _SHAPES])
        image = f"images/{index}.png"
        made[image], unknown = _polygon(rng, corners)
        question = f"The diagram shows the angles of a {_SHAPES[corners]}, in degrees. Find x."
        content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
        rows.append(json.dumps({"prompt": [{"role": "user", "content": content}], "label": str(unknown)}) + "\n")
    return made | {"train.jsonl": "".join(rows)}


def _polygon(rng: random.Random, corners: int) -> tuple[bytes, int]:
    """Draw a polygon in a circle, with every angle labelled but one. Return its PNG and that angle."""
    # Even degrees, so that every angle, which is half of the arc that it faces, is whole.
    turns = [2 * (180 * corner // corners + rng.randint(-45 // corners, 45 // corners)) for corner in range(corners)]
    angles = [180 - (turns[(at + 1) % corners] - turns[at - 1]) % 360 // 2 for at in range(corners)]
    side, unknown = 160 + 24 * corners, rng.randrange(corners)

    def point(turn: int, radius: float) -> tuple[float, float]:
        radians = math.radians(turn)
        return side * (0.5 + radius * math.cos(radians)), side * (0.5 + radius * math.sin(radians))

    image = Image.new("L", (side, side), "white")
    pen = ImageDraw.Draw(image)
    pen.polygon([point(turn, 0.46) for turn in turns], outline="black", width=2)
    for corner, (turn, angle) in enumerate(zip(turns, angles, strict=True)):
        pen.text(point(turn, 0.32), "x" if corner == unknown else str(angle), "black", anchor="mm", font_size=16)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue(), angles[unknown]

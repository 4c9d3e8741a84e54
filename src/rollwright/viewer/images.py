"""Read a run's stored images, in a form and a size that a browser takes."""

import io

from PIL import Image

from rollwright.viewer.run import Run

_SHOWN_AS_THEY_ARE = ("PNG", "JPEG", "GIF", "WEBP")
_MOST_BYTES = 300_000
_MOST_PIXELS = (1280, 1280)


def read_image(run: Run, name: str) -> tuple[bytes, str] | None:
    """Return the bytes and their media type, or None for anything that is not one of the run's images."""
    path = run.file(name)
    if path is None or path.parent != (run.folder / "rollouts/images").resolve():
        return None
    try:
        with Image.open(path) as image:
            if image.format in _SHOWN_AS_THEY_ARE and path.stat().st_size <= _MOST_BYTES:
                return path.read_bytes(), Image.MIME[image.format]
            image.thumbnail(_MOST_PIXELS)
            white, file = Image.new("RGBA", image.size, "white"), io.BytesIO()
            Image.alpha_composite(white, image.convert("RGBA")).convert("RGB").save(file, "JPEG")
            return file.getvalue(), "image/jpeg"
    except (OSError, ValueError, Image.DecompressionBombError):
        return None

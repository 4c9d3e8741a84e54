"""Read a run's stored images, in a form and a size that a browser takes."""

import io

from PIL import Image

from rollwright.viewer.run import Run

_BROWSER_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
_MAX_BYTES = 300_000
_MAX_SIZE = (1280, 1280)


def read_image(run: Run, name: str) -> tuple[bytes, str] | None:
    """Return the bytes and their media type, or None for anything that is not one of the run's images."""
    path = run.file(name)
    if path is None or path.parent != (run.folder / "rollouts/images").resolve():
        return None
    try:
        with Image.open(path) as image:
            if image.format in _BROWSER_FORMATS and path.stat().st_size <= _MAX_BYTES:
                return path.read_bytes(), Image.MIME[image.format]
            image.thumbnail(_MAX_SIZE)
            white, file = Image.new("RGBA", image.size, "white"), io.BytesIO()
            Image.alpha_composite(white, image.convert("RGBA")).convert("RGB").save(file, "JPEG")
            return file.getvalue(), "image/jpeg"
    except (OSError, ValueError, Image.DecompressionBombError):
        return None

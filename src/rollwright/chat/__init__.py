"""Between messages and token ids: templates, turn boundaries, images and tool-call formats."""

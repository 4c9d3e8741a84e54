"""Upload an export to a new repository on the Hugging Face hub."""

import re
import shlex
from pathlib import Path

from rollwright.core.errors import InputError, RunError


def require_new(repository: str) -> None:
    """Refuse a repository that exists, since its files would be replaced, and it may be public."""
    from huggingface_hub import HfApi

    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise InputError(f"--push is {repository!r}, and must be ORG/NAME.")
    try:
        HfApi().whoami()
        exists = HfApi().repo_exists(repository)
    except Exception as error:  # the hub client has its own kinds
        raise InputError(f"Cannot push to {repository}: {error} To log in, run `hf auth login`.") from error
    if exists:
        raise InputError(f"{repository} exists already on the hub. Choose a new name.")


def push(folder: Path, repository: str, *, public: bool) -> str:
    """Create the repository, upload the folder to it, and return its address."""
    from huggingface_hub import HfApi

    try:
        address = HfApi().create_repo(repository, private=not public)
        HfApi().upload_folder(repo_id=repository, folder_path=folder, commit_message="Export from Rollwright")
    except Exception as error:  # the hub client has its own kinds
        again = shlex.join(["hf", "upload", repository, str(folder), ".", *([] if public else ["--private"])])
        raise RunError(f"Cannot push to {repository}: {error}\nThe export is whole. To upload it: {again}") from error
    return str(address)

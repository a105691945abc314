"""Files from Hugging Face, through the optional `hub` extra."""

from pathlib import Path

from tilery.dsl.errors import FileError


def download(repository: str, filename: str) -> Path:
    """Where a file of a model's repository lies on disk, once fetched or found in the hub's cache."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise FileError(
            f"fetching {repository} needs huggingface_hub; install it with "
            '`pip install ".[hub]"` in a clone of Tilery, or use a local file'
        ) from error
    try:
        return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the client's errors, and its HTTP library's, have no common base
        raise FileError(f"cannot fetch {filename} of {repository} from Hugging Face: {error}") from error

"""Locates and identifies a backbone's initial weights."""

import hashlib
from functools import lru_cache
from pathlib import Path

from orchestrator.config.settings import EncoderSettings
from orchestrator.errors import InputError

_WEIGHTS_KEYWORDS = ("pretrained", "random")


def get_weights_identity(encoder: EncoderSettings) -> str:
    """Returns the identity of `encoder.weights` in a job's key: the keyword, or the file's content hash."""
    if encoder.weights in _WEIGHTS_KEYWORDS:
        return encoder.weights
    try:
        return hash_weights_file(Path(encoder.weights).expanduser().absolute())
    except OSError as error:
        raise InputError(
            f"Cannot read encoder.weights {encoder.weights} ({error.strerror}). "
            "Give a weights file, 'pretrained' or 'random'."
        ) from error


def check_weights_unchanged(file: Path, identity: str) -> None:
    """Raises `InputError` if the content hash of `file` is not `identity`. Call it after reading `file`."""
    if hash_weights_file(file) != identity:
        raise InputError(f"encoder.weights {file} has changed since the sweep was planned. Restore it")


def hash_weights_file(file: Path) -> str:
    file_status = file.stat()
    return _hash_file(file, file_status.st_ino, file_status.st_ctime_ns, file_status.st_size)


@lru_cache(maxsize=4)
def _hash_file(file: Path, *cache_key: int) -> str:
    with file.open("rb") as stream:
        return "sha256:" + hashlib.file_digest(stream, "sha256").hexdigest()


def find_timm_repository(name: str) -> str:
    """Returns the Hugging Face repository of the timm model `name`. The tag is optional."""
    import timm  # Imports PyTorch.

    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError as error:
        raise InputError(
            f"encoder.backbone {name!r} is not tiny, mit-b0, or a model of timm. See timm.list_pretrained()."
        ) from error
    return config.hf_hub_id or f"timm/{name}"


def fetch_weights_file(encoder: EncoderSettings) -> Path | None:
    """Returns the weights file, or None for random weights. Downloads pretrained weights if not cached."""
    if encoder.weights not in _WEIGHTS_KEYWORDS:
        return Path(encoder.weights).expanduser().absolute()
    if encoder.weights == "random":
        return None

    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, filename = "nvidia/mit-b0", "pytorch_model.bin"
    if encoder.backbone != "mit-b0":
        repository, filename = find_timm_repository(encoder.backbone), "model.safetensors"
    try:
        cached = try_to_load_from_cache(repository, filename)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, filename))
    except Exception as error:  # The hub's client also propagates its HTTP library's errors.
        raise InputError(
            f"Cannot get {filename} of {repository} from Hugging Face ({type(error).__name__}). "
            "Check encoder.backbone and the connection, run `popseg prepare` on a node with internet access, "
            "or pass --set encoder.weights=FILE."
        ) from error

"""Caches the properties of backbones, so that a sweep on cached features need not import timm."""

from contextlib import suppress
from importlib.metadata import version

from pydantic import TypeAdapter, ValidationError

from orchestrator import __version__
from orchestrator.config.machine import get_cache_directory
from orchestrator.config.settings import EncoderSettings
from orchestrator.config.weights import fetch_weights_file, get_weights_identity
from orchestrator.planning.jobs import compute_digest
from orchestrator.runtime.workspace import BackboneMetadata
from orchestrator.storage.files import write_atomically

_ADAPTER = TypeAdapter(BackboneMetadata)


def load_backbone_metadata(encoder: EncoderSettings) -> BackboneMetadata:
    """On the first call for a backbone and its weights, downloads and validates them."""
    identity = get_weights_identity(encoder)
    weights_file = None if identity == encoder.weights else str(fetch_weights_file(encoder))
    key = compute_digest([encoder.backbone, identity, weights_file, __version__, version("timm")])
    file = get_cache_directory() / "backbones" / f"{key}.json"
    with suppress(OSError, ValidationError):
        metadata = _ADAPTER.validate_json(file.read_bytes())
        if metadata.weights is None or metadata.weights.exists():
            return metadata
    from orchestrator.runtime.networks import inspect_backbone  # Imports PyTorch.

    metadata = inspect_backbone(encoder, fetch_weights_file(encoder))
    write_atomically(file, _ADAPTER.dump_json(metadata), durable=False)
    return metadata

"""The table of output formats."""

from orchestrator.api.writers.base import MaskWriter
from orchestrator.api.writers.coco import CocoWriter
from orchestrator.api.writers.geojson import GeoJsonWriter
from orchestrator.api.writers.labelme import LabelMeWriter
from orchestrator.api.writers.png import PngWriter
from orchestrator.api.writers.yolo import YoloWriter

WRITER_BY_FORMAT: dict[str, type[MaskWriter]] = {
    "png": PngWriter,
    "coco": CocoWriter,
    "labelme": LabelMeWriter,
    "yolo": YoloWriter,
    "geojson": GeoJsonWriter,
}

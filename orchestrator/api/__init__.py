"""The Python interface for custom datasets. Each function is also a verb of the command line."""

from orchestrator.api.adapting import adapt
from orchestrator.api.checking import Findings, check
from orchestrator.api.evaluating import Scores, evaluate
from orchestrator.api.exporting import export
from orchestrator.api.extracting import extract
from orchestrator.api.importing import import_checkpoint
from orchestrator.api.model import Model
from orchestrator.api.predicting import predict
from orchestrator.api.training import train
from orchestrator.errors import InputError
from popseg_datasets.source import DataError

__all__ = [
    "DataError", "Findings", "InputError", "Model", "Scores", "adapt", "check", "evaluate", "export",
    "extract", "import_checkpoint", "predict", "train",
]  # fmt: skip

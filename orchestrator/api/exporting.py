"""Exports a model as one ONNX file, verified against PyTorch before it is written."""

import copy
import json
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.api.model import Model, PathLike
from orchestrator.errors import InputError
from orchestrator.storage.files import write_atomically
from popseg_models.head import Head
from popseg_models.ops.upsampling import Grid

_RELATIVE_TOLERANCE = 1e-3


class _ExportWrapper(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = copy.deepcopy(model.network).cpu().eval()
        self.first_channel, size = int(model.metadata.hidden_background), model.view_transform.size
        self.grid = Grid((size, size), model.predictor.align_corners)

    def forward(self, image: Tensor) -> Tensor:
        encoded = self.network.encode_images([torch.cat([image, torch.ones_like(image[:, :1])], dim=1)])
        return self.grid.upsample(self.network.head.compute_logits(encoded)[:, self.first_channel :])


def export(model: Model, file: PathLike) -> float:
    """Writes `model` to the new ONNX `file`.

    Returns the maximum difference between the logits of ONNX Runtime and PyTorch, relative to the largest
    absolute logit.
    """
    path, head = Path(file).expanduser(), model.network.head
    if path.exists():
        raise InputError(f"{path} already exists. Remove it, or change --out.")
    if head.keeps_supports or type(head).predict is not Head.predict:
        raise InputError(
            "This model's method needs per-photo computation besides a forward pass, so it has no ONNX form."
        )
    if not all(map(find_spec, ("onnxscript", "onnxruntime"))):
        raise InputError("Exporting needs ONNX's packages. Install popseg[onnx].")
    import onnxruntime

    network, size = _ExportWrapper(model).eval(), model.view_transform.size
    tracing_input, test_input = (
        torch.rand(2, 1, 3, size, size, generator=torch.Generator().manual_seed(0)) * 255
    )
    with torch.no_grad():
        expected = network(test_input).numpy()  # Before tracing, which would cache fake tensors.
        program = torch.onnx.export(
            network, (tracing_input,), input_names=["image"], output_names=["logits"], verbose=False
        )
    assert program is not None and model.network.backbone is not None
    padding = (
        [0, 0, 0]
        if model.view_transform.fit == "black-pad"
        else model.network.backbone.mean.flatten().tolist()
    )
    program.model.metadata_props.update(
        {
            "classes": json.dumps(
                [model_class.model_dump() for model_class in model.metadata.classes[network.first_channel :]]
            ),
            "preprocessing": json.dumps(
                {"size": size, "fit": model.view_transform.fit, "padding_rgb": padding}
            ),
            "scaling": json.dumps(asdict(model.metadata.scaling)),
        }
    )
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"image": test_input.numpy()})
    difference = float(np.abs(logits - expected).max() / np.abs(expected).max())
    if not difference <= _RELATIVE_TOLERANCE:
        raise RuntimeError(
            f"ONNX Runtime's logits differ from PyTorch's by {difference:.2g}, so nothing was written"
        )
    write_atomically(path, content)
    return difference

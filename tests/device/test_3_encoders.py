"""Tests cuDNN and the bf16 kernels, which the simulated GPU does not cover."""

import numpy as np
import pytest

from tests.device.support import FROZEN_SETTINGS, read_losses, read_manifests, run_on_gpu

ENCODERS = {
    "pspnet": ["encoder.backbone=resnet18", "encoder.decoder=pyramid", "views.fit=pad", "views.size=65"],
    "segformer": ["encoder.backbone=mit-b0", "encoder.decoder=segformer", "views.fit=short-side"],
    "vit": ["encoder.backbone=vit_tiny_patch16_224", *FROZEN_SETTINGS],
}


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoder_is_captured_in_bf16_and_matches_fp32_losses(tmp_path, encoder):
    methods = "methods=pop-rt,ft" + ",capl,bam,panet,pfenet" * (encoder == "pspnet")
    settings = [methods, *ENCODERS[encoder], "base.lr=0.0001", "update.lr=0.0001", "meta.lr=0.0001"]
    bf16_run = run_on_gpu(tmp_path, *settings, "precision=bf16")
    fp32_run = run_on_gpu(tmp_path, *settings, "resources.execution=eager")
    assert set(read_manifests(bf16_run, "execution")) == {"graph"}
    first_losses = [
        [curve[0]["loss"] for curve in read_manifests(run, "curve")] for run in (bf16_run, fp32_run)
    ]
    np.testing.assert_allclose(*first_losses, rtol=0.1)
    assert np.isfinite(read_losses(bf16_run)).all()

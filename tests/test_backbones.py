import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from transformers import SegformerConfig, SegformerForImageClassification

from popseg_models.encoders.backbones import build_backbone, wrap_backbone
from popseg_models.encoders.weights import BackboneError, read_weights


def build_pixels(height, width):
    torch.manual_seed(0)
    return torch.cat([torch.randint(256, (1, 3, height, width)), torch.ones(1, 1, height, width)], 1).byte()


def normalise_pixels(view):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (view[:, :3] / 255 - mean) / std


def test_resnet_has_stride_8_and_dilates_every_block():
    backbone = build_backbone("resnet50.tv_in1k", None).eval()
    assert [block.conv2.dilation for block in backbone.network.layer3] == [2] * 6
    assert [block.conv2.dilation for block in backbone.network.layer4] == [4] * 3
    assert backbone(build_pixels(65, 41))[0].shape == (1, 2048, 9, 6)


def test_padding_is_zero_after_normalising():
    backbone, view = build_backbone("tiny", None), build_pixels(16, 16)
    view[:, 3, 8:] = 0
    expected = normalise_pixels(view)
    expected[..., 8:, :] = 0
    torch.testing.assert_close(backbone(view)[0], backbone.network(expected))


def test_vit_map_is_its_patch_tokens(tmp_path):
    original = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k").eval()
    save_file(original.state_dict(), tmp_path / "vit.safetensors")
    backbone = build_backbone(
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k", tmp_path / "vit.safetensors"
    ).eval()
    view = build_pixels(224, 224)
    expected = original.forward_intermediates(view[:, :3] / 127.5 - 1, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(backbone(view), expected, rtol=1e-4, atol=1e-4)
    assert backbone(build_pixels(50, 97))[0].shape == (1, 192, 3, 6)


@pytest.mark.parametrize(
    ("modify_state", "expected_message"),
    [
        (lambda state: state.pop("layer2.0.conv1.weight"), "1 missing.*layer2.0.conv1.weight"),
        (lambda state: state.update(extra=torch.zeros(1)), "1 unexpected.*extra"),
        (lambda state: state.update({"bn1.bias": torch.zeros(1)}), "1 misshapen.*bn1.bias"),
    ],
)
def test_weights_load_strictly(tmp_path, modify_state, expected_message):
    state = timm.create_model("resnet18").state_dict()
    modify_state(state)
    torch.save(state, tmp_path / "weights.pth")
    with pytest.raises(BackboneError, match=expected_message):
        build_backbone("resnet18", tmp_path / "weights.pth")


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_invalid_weights_file_is_named_in_the_error(tmp_path, name):
    (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(BackboneError, match=name):
        build_backbone("tiny", tmp_path / name)


def test_pop_deep_stem_checkpoint_loads(tmp_path, shared):
    rows = [
        line.split("\t") for line in (shared / "oracles/pop-checkpoint-keys.tsv").read_text().splitlines()
    ]
    state = {
        key.removeprefix("module.backbone."): torch.rand([int(side) for side in shape.split("x")])
        for key, shape in rows
        if ".backbone." in key and shape
    }
    torch.save(state, tmp_path / "resnet50_v2.pth")
    network = build_backbone("resnet50s.gluon_in1k", tmp_path / "resnet50_v2.pth").network
    assert torch.equal(network.conv1[4].weight, state["bn2.weight"])
    assert torch.equal(network.bn1.weight, state["bn3.weight"])


def test_mit_b0_loads_a_checkpoint_in_the_published_format(tmp_path):
    original = SegformerForImageClassification(SegformerConfig()).eval()
    original.save_pretrained(tmp_path)
    state = read_weights(tmp_path / "model.safetensors")
    assert "segformer.encoder.block.0.0.attention.self.query.weight" in state
    torch.save(state, tmp_path / "pytorch_model.bin")
    backbone, view = build_backbone("mit-b0", tmp_path / "pytorch_model.bin").eval(), build_pixels(64, 96)
    for layer in original.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = 1e-6
    maps = backbone(view)
    assert [tuple(m.shape[1:]) for m in maps] == [(32, 16, 24), (64, 8, 12), (160, 4, 6), (256, 2, 3)]
    torch.testing.assert_close(
        maps[-1], original.segformer(normalise_pixels(view)).last_hidden_state, rtol=1e-3, atol=1e-3
    )

    del state["segformer.encoder.layer_norm.2.bias"]
    torch.save(state, tmp_path / "pytorch_model.bin")
    with pytest.raises(BackboneError, match="1 missing"):
        build_backbone("mit-b0", tmp_path / "pytorch_model.bin")


def save_timm_classifier(name, directory, **options):
    """Returns a random timm classifier, and a backbone that is loaded from its checkpoint."""
    torch.manual_seed(0)
    classifier = timm.create_model(name, **options).eval()
    for parameter in classifier.parameters():  # Otherwise, norms and residual branches are identities.
        parameter.data += 0.02 * torch.randn_like(parameter)
    save_file(classifier.state_dict(), directory / "model.safetensors")
    return classifier, build_backbone(name, directory / "model.safetensors").eval()


def normalise_for_model(view, classifier):
    mean, std = (torch.tensor(classifier.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return (view[:, :3] / 255 - mean) / std


def fuse_stages(stages, size):
    scaled = [stage / stage.square().mean(1, keepdim=True).sqrt() for stage in stages]
    return torch.cat([F.interpolate(stage, size, mode="bilinear") for stage in scaled], dim=1)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("convnext_atto", (64, 96)),  # The feature extractor flattens module names.
        ("mobilenetv3_small_050", (64, 96)),  # It is a separate class, without the head's convolution.
        ("regnetx_002", (64, 96)),
        ("swin_tiny_patch4_window7_224", (224, 224)),  # It returns channels-last maps.
        ("maxvit_rmlp_pico_rw_256", (256, 256)),
    ],
)
@torch.no_grad()
def test_hierarchical_model_fuses_the_last_two_timm_stages(tmp_path, name, size):
    classifier, backbone = save_timm_classifier(name, tmp_path)
    view = build_pixels(*size)
    stages = classifier.forward_intermediates(normalise_for_model(view, classifier), intermediates_only=True)
    assert [stage.shape[2] for stage in stages[-2:]] == [size[0] // 16, size[0] // 32]
    expected = fuse_stages(stages[-2:], stages[-2].shape[2:])
    torch.testing.assert_close(backbone(view), [expected], rtol=1e-3, atol=1e-3)

    for height, width in [(32, 32), (308, 308), (473, 90)]:
        (features,) = backbone(build_pixels(height, width))
        assert (features.shape[1],) == backbone.channels
        assert features.shape[2] >= height / 16 and features.shape[3] >= width / 16
        assert features.isfinite().all()


@torch.no_grad()
def test_isotropic_model_keeps_its_final_norm_and_the_input_resolution(tmp_path):
    classifier, backbone = save_timm_classifier("eva02_tiny_patch14_224", tmp_path, dynamic_img_size=True)
    view = build_pixels(56, 98)
    tokens = classifier.forward_features(normalise_for_model(view, classifier))[:, 1:]
    expected = fuse_stages([tokens.mT.unflatten(2, (4, 7))], (4, 7))
    torch.testing.assert_close(backbone(view), [expected], rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_fixed_size_model_resizes_the_whole_input(tmp_path):
    classifier, backbone = save_timm_classifier("resmlp_12_224", tmp_path)
    view = build_pixels(473, 100)
    images = F.interpolate(normalise_for_model(view, classifier), (224, 224), mode="bilinear")
    expected = fuse_stages([classifier.forward_features(images).mT.unflatten(2, (14, 14))], (30, 14))
    torch.testing.assert_close(backbone(view), [expected], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("modify_state", "expected_message"),
    [
        (lambda state: state.pop("stem.0.weight"), "1 missing.*stem_0.weight"),
        (lambda state: state.update(extra=torch.zeros(1)), "1 unexpected.*extra"),
        (lambda state: state.update({"stem.0.bias": torch.zeros(1)}), "1 misshapen.*stem_0.bias"),
    ],
)
def test_feature_extractor_weights_load_strictly(tmp_path, modify_state, expected_message):
    state = timm.create_model("test_convnext", num_classes=7).state_dict()
    modify_state(state)
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(BackboneError, match=expected_message):
        build_backbone("test_convnext", tmp_path / "model.safetensors")


def test_checkpoint_may_contain_non_persistent_buffers(tmp_path):
    name = "swin_tiny_patch4_window7_224"
    classifier = timm.create_model(name)
    buffers = {key: buffer.contiguous() for key, buffer in classifier.named_buffers()}
    assert buffers.keys() - classifier.state_dict().keys()
    save_file(classifier.state_dict() | buffers, tmp_path / "model.safetensors")
    network = build_backbone(name, tmp_path / "model.safetensors").network
    assert torch.equal(network.patch_embed.proj.weight, classifier.patch_embed.proj.weight)


@pytest.mark.parametrize("name", ["test_efficientnet", "xception41", "levit_128s"])
def test_every_trainable_parameter_receives_a_gradient(name):
    backbone = build_backbone(name, None)
    assert all(module.training for module in backbone.modules())
    backbone(build_pixels(32, 32).repeat(2, 1, 1, 1))[0].sum().backward()
    assert all((weight.grad is not None) == weight.requires_grad for weight in backbone.parameters())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_timm_backbone_exports_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    _, backbone = save_timm_classifier("test_convnext", tmp_path)
    view = build_pixels(50, 75).float()
    torch.onnx.export(backbone, (view,), tmp_path / "model.onnx", input_names=["pixels"], verbose=False)
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"pixels": view.numpy()})
    torch.testing.assert_close(torch.from_numpy(actual), backbone(view)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("convnext_missing", "is not tiny, mit-b0, or a model of timm"), ("convnext_atto.missing", "tag")],
)
def test_unknown_name_is_rejected(name, expected_message):
    with pytest.raises(BackboneError, match=expected_message):
        build_backbone(name, None)


def test_model_without_feature_maps_is_rejected(monkeypatch):
    def create_model(name, features_only=False):
        if features_only:
            raise RuntimeError("features_only not implemented")
        return nn.Linear(1, 1)

    monkeypatch.setattr(timm, "create_model", create_model)
    with pytest.raises(BackboneError, match=r"feature maps for 'convnext_atto'.*features_only"):
        build_backbone("convnext_atto", None)


class StatefulNetwork(nn.Module):
    """Draws random numbers and updates a buffer in evaluation mode too."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4))
        self.second = nn.Conv2d(4, 6, 2, 2).eval()
        self.register_buffer("noise", torch.zeros(1))

    def forward(self, images):
        self.noise += torch.rand(1)
        fine = self.first(images)
        return fine, self.second(fine)


def test_wrap_backbone_finds_channels_without_side_effects():
    network = StatefulNetwork()
    original, random_state = copy.deepcopy(network), torch.get_rng_state()
    backbone = wrap_backbone(network)
    assert backbone.channels == (4, 6)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(network.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert [layer.training for layer in network.modules()] == [layer.training for layer in original.modules()]
    view = build_pixels(16, 24)
    torch.testing.assert_close(backbone(view), list(original(normalise_pixels(view))), rtol=1e-4, atol=1e-4)


def test_wrap_backbone_accepts_a_single_map():
    backbone = wrap_backbone(nn.AvgPool2d(4))
    assert backbone.channels == (3,)
    assert [features.shape for features in backbone(build_pixels(16, 24))] == [(1, 3, 4, 6)]


@pytest.mark.parametrize(
    ("network", "expected_message"),
    [
        (nn.Flatten(), r"Flatten must return a feature map.*\[1, 150528\]"),
        (nn.Conv2d(1, 1, 1), r"Conv2d failed on an input of shape \[1, 3, 224, 224\]"),
    ],
)
def test_wrap_backbone_rejects_an_incompatible_module(network, expected_message):
    with pytest.raises(BackboneError, match=expected_message):
        wrap_backbone(network)

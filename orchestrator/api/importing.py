"""Checkpoints of POP's release, as models."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.api.classes import append_classes
from orchestrator.api.data import ignore_progress, open_dataset
from orchestrator.api.model import Model, ModelMetadata, PathLike, build_untrained_network
from orchestrator.api.replay import pack_replay
from orchestrator.config.settings import HeadSettings
from orchestrator.errors import InputError, build_unknown_name_error
from orchestrator.experiment.resolve import resolve
from orchestrator.features.frozen_encoder import EncodedView, load_pixel_view
from orchestrator.planning.class_order import list_class_orders
from orchestrator.planning.jobs import Architecture, UpdateMetadata
from orchestrator.training.replay import draw_replay
from popseg_datasets.folds import Fold
from popseg_datasets.source import ProgressCallback
from popseg_datasets.transforms import ViewId
from popseg_models.encoders.weights import BackboneError, load_state_strictly, read_weights
from popseg_models.methods.pop.release import NOVEL_PROTOTYPES, convert_tensor_name
from popseg_models.methods.pop.spec import POP_BASE


def import_checkpoint(
    file: PathLike,
    dataset: str,
    fold: int,
    *,
    class_order: str | None = None,
    data_root: PathLike | None = None,
    replay: int = 8,
    progress: ProgressCallback = ignore_progress,
) -> Model:
    """Reads a base or an updated ResNet-50 checkpoint. It does not record its data set and fold.

    An updated COCO checkpoint needs `class_order`, the order of its novel classes: python3.6 or ascending.
    Given that data set in `data_root`, the model keeps the features of `replay` images of each class.
    """
    if dataset not in ("voc", "coco") or fold not in range(4):
        raise InputError("POP's release has checkpoints for --dataset voc or coco, and --fold 0 to 3.")
    experiment, path = resolve(None, dataset=dataset, recipe="released"), Path(file).expanduser()
    settings, dataset_spec = experiment.settings, experiment.dataset_spec
    split = Fold(len(dataset_spec.classes), dataset_spec.folds[fold])
    orders = list_class_orders(split.novel)
    if class_order not in (None, *orders):
        raise build_unknown_name_error("class order", str(class_order), orders)
    try:
        state = {convert_tensor_name(name): value for name, value in read_weights(path).items()}
        state |= {name: value.flatten(1) for name, value in state.items() if ".classifier." in name}
        updated = NOVEL_PROTOTYPES in state
        metadata = ModelMetadata(
            classes=append_classes([], dataset_spec, split.channels if updated else split.base),
            architecture=Architecture(
                encoder=settings.encoder,
                views=settings.views,
                head=HeadSettings(kind=POP_BASE.name, **POP_BASE.options().model_dump()),
                base_classes=len(split.base),
                novel_classes=len(split.novel),
            ),
            additions=[UpdateMetadata(classes=len(split.novel))] * updated,
        )
        network = build_untrained_network(metadata)
        state["head.unused"] = network.state_dict()["head.unused"]
        load_state_strictly(network, state, path)
        if updated and len(set(orders.values())) > 1:
            if class_order is None:
                raise InputError(
                    f"{path} does not record the order of its novel classes, which depends on the Python "
                    "that trained it. Add --class-order python3.6 for the release's own environment, or "
                    f"--class-order ascending if list(set(range({fold + 1}, {fold + 78}, 4))) "
                    "ascends in yours."
                )
            rows = [orders[class_order].index(class_id) for class_id in split.novel]
            load_state_strictly(network, state | {NOVEL_PROTOTYPES: state[NOVEL_PROTOTYPES][rows]}, path)
    except BackboneError as error:
        raise InputError(
            f"Cannot import a {dataset_spec.title} checkpoint of POP's release: {error}."
        ) from error
    model = Model(metadata, network)
    if not (data_root and replay):
        return model
    train = open_dataset(dataset, data_root, progress)[1].train

    def load_views(view_ids: Sequence[ViewId]) -> list[EncodedView]:
        views = (load_pixel_view(train, view_id, model.view_transform) for view_id in view_ids)
        return [
            EncodedView(
                [model.predictor.encode_images(pixels.numpy()).features[0].permute(1, 2, 0).cpu()], labels
            )
            for (pixels,), labels in views
        ]

    return replace(
        model, replay=pack_replay(draw_replay(load_views, train, split, replay, progress, updated=updated))
    )

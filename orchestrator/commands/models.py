"""The verbs that make a model: train, adapt, extract and import."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orchestrator.commands.exit_status import exit_with_message, report_progress
from orchestrator.commands.notes import print_dataset_notes
from orchestrator.commands.options import Assignments, DataRoot, Dataset, ModelInput, ModelOutput, split_names
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.api import Model

_TRIAL_COLUMN_HELP = "The trial's, if the sweep has several."
_Replay = Annotated[int, Option(min=0, help="Images of each class whose features the model keeps for adapt.")]


def _save_model(model: Model, out: Path) -> None:
    try:
        model.save(out)
    except OSError as error:
        remedy = "Its training is kept: correct" if model.training_directory else "Correct"
        exit_with_message(
            f"Error: cannot save the model as {out} ({error.strerror}). {remedy} that, and run this again.", 1
        )
    print(f"{out}: " + ", ".join(f"{value} {name}" for value, name in model.classes.items()))


def train(
    dataset: Dataset,
    out: ModelOutput,
    data_root: DataRoot = None,
    recipe: Annotated[
        str | None, Option(help="lite (the default for your own data), paper, released or smoke.")
    ] = None,
    without: Annotated[
        str, Option(metavar="A,B", help="Classes to train as background, and add later.")
    ] = "",
    replay: _Replay = 8,
    assignments: Assignments = None,
) -> None:
    """Train a model that can later learn classes from a few masks. The same command resumes it."""
    with report_progress() as progress:
        from orchestrator import api

        api.model.check_output_directory(out)
        print_dataset_notes(dataset)
        model = api.train(
            dataset,
            data_root=data_root,
            recipe=recipe,
            without=split_names(without),
            replay=replay,
            settings=assignments or (),
            progress=progress,
        )
        _save_model(model, out)


def adapt(
    model: ModelInput,
    support: Annotated[
        str, Option(metavar="DIR|FILE.yaml", help="A few images with labels of the new classes.")
    ],
    out: ModelOutput,
    seed: Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the order of the images.")] = 0,
    assignments: Assignments = None,
) -> None:
    """Make a new model that also knows the supports' classes. MODEL stays as it is."""
    with report_progress() as progress:
        from orchestrator import api

        if api.model.check_output_directory(out).resolve().is_relative_to(model.resolve()):
            raise InputError(f"{out} is inside the model, which is never changed. Change --out.")
        loaded = api.Model.load(model)
        if loaded.metadata.adaptable:  # Otherwise `adapt` refuses it, whatever the supports are.
            print_dataset_notes(support, hold_out=False)
        _save_model(api.adapt(loaded, support, seed=seed, settings=assignments or (), progress=progress), out)


def extract(
    run: Annotated[str, Argument(metavar="DIR", help="A sweep's run directory.")],
    out: ModelOutput,
    key: Annotated[
        str | None, Option(help="The trial's key in trials.parquet; or give its other columns.")
    ] = None,
    method: Annotated[
        str | None, Option(help=f"{_TRIAL_COLUMN_HELP} For an external method, its FILE.py.")
    ] = None,
    fold: Annotated[int | None, Option(help=_TRIAL_COLUMN_HELP)] = None,
    shot: Annotated[int | None, Option(help=_TRIAL_COLUMN_HELP)] = None,
    seed: Annotated[int | None, Option(help=_TRIAL_COLUMN_HELP)] = None,
    lam: Annotated[float | None, Option("--lambda", help=_TRIAL_COLUMN_HELP)] = None,
    tau: Annotated[float | None, Option(help=_TRIAL_COLUMN_HELP)] = None,
    grid: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="The trial's value on a grid axis. Repeatable.")
    ] = None,
    step: Annotated[int | None, Option(help="Of an incremental trial. Default: the last.")] = None,
    base: Annotated[bool, Option("--base", help="Save the trial's base model, without the update.")] = False,
    data_root: Annotated[
        Path | None, Option(metavar="DIR", help="If the data has moved since the sweep.")
    ] = None,
    replay: _Replay = 8,
) -> None:
    """Save one trial of a sweep as a model."""
    with report_progress() as progress:
        from orchestrator import api
        from orchestrator.experiment.layers import parse_assignment

        api.model.check_output_directory(out)
        columns = dict(key=key, method=method, fold=fold, shot=shot, seed=seed, lam=lam, tau=tau, step=step)  # noqa: C408
        trial = {name: value for name, value in columns.items() if value is not None}
        for assignment in grid or ():
            trial |= parse_assignment(assignment)
        model = api.extract(run, data_root=data_root, replay=replay, progress=progress, base=base, **trial)
        _save_model(model, out)


def import_(
    file: Annotated[Path, Argument(metavar="CHECKPOINT.pth", help="A base or updated ResNet-50 model.")],
    dataset: Annotated[str, Option(help="voc or coco.")],
    fold: Annotated[int, Option(help="The fold that it was trained on.")],
    out: ModelOutput,
    class_order: Annotated[
        str | None, Option(help="Of an updated COCO model's novel classes: python3.6 or ascending.")
    ] = None,
    data_root: Annotated[
        Path | None, Option(metavar="DIR", help="Holds that data set. Give it if you will adapt the model.")
    ] = None,
    replay: _Replay = 8,
) -> None:
    """Save a checkpoint of POP's release as a model."""
    with report_progress() as progress:
        from orchestrator import api

        api.model.check_output_directory(out)
        model = api.import_checkpoint(
            file,
            dataset,
            fold,
            class_order=class_order,
            data_root=data_root,
            replay=replay,
            progress=progress,
        )
        _save_model(model, out)

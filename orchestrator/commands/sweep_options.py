"""The options that `popseg sweep` and `popseg prepare` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from orchestrator.commands.options import Address, Assignments, DataRoot, RunDirectoryOutput

if TYPE_CHECKING:
    from orchestrator.experiment.resolve import Experiment


def _build_list_option(name: str, text: str) -> object:
    return Option(name, metavar="A,B", help=text)


@dataclass(frozen=True)
class SweepOptions:
    file: Annotated[
        Path | None, Argument(metavar="EXPERIMENT.yaml", help="Settings; options win over it.")
    ] = None
    dataset: Annotated[
        str | None,
        Option(
            help="shapes (generated; the default), voc, voc-10i, coco, coco-to-voc, ade20k, DIR or FILE.yaml."
        ),
    ] = None
    data_root: DataRoot = None
    recipe: Annotated[
        str | None,
        Option(help="paper (the default; lite for your own data), released, lite (for a CPU) or smoke."),
    ] = None
    methods: Annotated[
        str | None,
        _build_list_option(
            "--methods",
            "Names, or Python files of your own, such as pop,my_method.py. Default: all rows of the tables.",
        ),
    ] = None
    tables: Annotated[
        str | None, _build_list_option("--tables", "Just the rows of tables 1, 2, 3, 4 or fixed-1.")
    ] = None
    folds: Annotated[
        str | None, _build_list_option("--folds", "Each fold has other novel classes. Default: all.")
    ] = None
    shots: Annotated[
        str | None, _build_list_option("--shots", "Supports for each novel class. Default: 1,5,10.")
    ] = None
    seeds: Annotated[
        str | None, _build_list_option("--seeds", "Each draws other supports. Default: 0,1,2,3,4.")
    ] = None
    lam: Annotated[str | None, _build_list_option("--lambda", "Weights of the method's regulariser.")] = None
    tau: Annotated[str | None, _build_list_option("--tau", "Temperatures of the method's regulariser.")] = (
        None
    )
    grid: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Values of any setting, such as update.lr=0.001,0.01. Repeatable."),
    ] = None
    assignments: Assignments = None
    base_model: Annotated[
        str | None,
        Option(metavar="DIR", help="A run directory or a model, in place of base training. May hold {fold}."),
    ] = None
    baseline: Annotated[
        str | None,
        Option(metavar="METHOD", help="The reference of paired differences. Default: the paper's."),
    ] = None
    out: RunDirectoryOutput = None
    address: Address = None
    in_process: Annotated[
        bool,
        Option("--in-process", help="Run the jobs here without Ray, so that debuggers and profilers work."),
    ] = False

    def resolve_experiment(self) -> Experiment:
        from orchestrator.experiment.resolve import resolve  # `--help` need not import it.

        return resolve(
            self.file,
            self.assignments or (),
            self.grid or (),
            base_model=self.base_model,
            baseline=self.baseline,
            dataset=self.dataset,
            data_root=self.data_root,
            recipe=self.recipe,
            methods=self.methods,
            tables=self.tables,
            folds=self.folds,
            shots=self.shots,
            seeds=self.seeds,
            tau=self.tau,
            out=self.out,
            address=self.address,
            **{"lambda": self.lam},
        )


def add_sweep_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces the first parameter of `command`, a `SweepOptions`, with one parameter for each field.

    Typer reads a command's options from its signature, and has no option groups.
    """
    shared_parameters = {
        name: parameter.replace(annotation=SweepOptions.__annotations__[name])
        for name, parameter in inspect.signature(SweepOptions).parameters.items()
    }
    _, *own_parameters = inspect.signature(command).parameters.values()
    parameters = [*shared_parameters.values(), *own_parameters]

    def run_command(**arguments: Any) -> None:
        command(SweepOptions(**{name: arguments.pop(name) for name in shared_parameters}), **arguments)

    run_command.__name__, run_command.__doc__ = command.__name__, command.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__dict__["__signature__"] = inspect.Signature(parameters)
    return run_command

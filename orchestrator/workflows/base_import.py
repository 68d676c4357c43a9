"""Stores the models of `base_model` in a run directory as finished base jobs."""

import hashlib
import json

from pydantic import TypeAdapter

from orchestrator.errors import InputError
from orchestrator.experiment.resolve import Experiment
from orchestrator.experiment.supplied_base import SuppliedBase
from orchestrator.planning.jobs import BaseJob
from orchestrator.planning.plan import Plan
from orchestrator.runtime.workspace import Workspace
from orchestrator.storage.files import parse_location, write_atomically
from popseg_datasets.source import PixelScaling


def import_base_models(experiment: Experiment, plan: Plan, workspace: Workspace) -> None:
    run_directory = workspace.run_directory
    supplied_by_digest = {
        phase.sha256: phase
        for bases in experiment.base_models.values()
        for base in bases.values()
        for phase in (base, *base.second_phases)
    }
    for job in plan.bases:
        if not job.imported_sha256 or run_directory.is_done(job):
            continue
        supplied = supplied_by_digest[job.imported_sha256]
        file = parse_location(supplied.location) / "model.safetensors"
        if not file.exists() or hashlib.sha256(content := file.read_bytes()).hexdigest() != supplied.sha256:
            raise InputError(f"{file} is missing, damaged or being replaced. Restore it.")
        if supplied.is_standalone:
            content = _convert_standalone_model(supplied, content, job, workspace.prepare_for_job(job))
        write_atomically(run_directory.get_job_file(job, "model.safetensors"), content)
        run_directory.mark_finished(
            job,
            sha256=hashlib.sha256(content).hexdigest(),
            seconds=supplied.seconds,
            curve=[],
            imported_from=supplied.location,
        )


def _convert_standalone_model(
    supplied: SuppliedBase, content: bytes, job: BaseJob, workspace: Workspace
) -> bytes:
    """Returns the weights as `job` stores them: without a frozen backbone, whose features are cached."""
    import safetensors.torch  # Imports PyTorch.

    from orchestrator.runtime import networks

    stored = json.loads((parse_location(supplied.location) / "model.json").read_bytes())
    scaling = TypeAdapter(PixelScaling).validate_python(stored.get("scaling", {}))
    if scaling != workspace.index.train.scaling:
        raise InputError(
            f"{supplied.location} was trained on photos with {scaling}, but the data set has "
            f"{workspace.index.train.scaling}. Set its bands and range in the data set file."
        )
    try:
        state = safetensors.torch.load(content)
        if job.encoder.frozen:
            for name, tensor in networks.build_initial_backbone(job, workspace.backbone).state_dict().items():
                if not tensor.equal(state.pop(f"backbone.{name}")):
                    raise InputError(
                        f"The frozen backbone of {supplied.location} differs from the {job.encoder.weights} "
                        f"weights of {job.encoder.backbone} on this machine. Train the model again."
                    )
        networks.build_base_model(job, workspace.backbone).load_state_dict(state)
    except (KeyError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{supplied.location} is damaged ({type(error).__name__}). Copy it again."
        ) from error
    return safetensors.torch.save(state)

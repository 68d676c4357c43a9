"""A trained base model that the setting `base_model` supplies in place of base training."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from orchestrator.errors import InputError

_SECOND_PHASE_FIELDS = ("views", "head", "training", "episode_shots")


@dataclass(frozen=True)
class SuppliedBase:
    location: str
    """The directory of its model.safetensors: a model, or a job of a run directory."""
    sha256: str
    settings: Mapping[str, Any]
    """The JSON values that it was trained with, by dotted key."""
    is_standalone: bool = False
    """If True, its weights include a frozen backbone's."""
    seconds: float = 0
    description: Mapping[str, Any] = field(default_factory=dict)
    """That of its job, if it is from a run directory."""
    second_phases: tuple[SuppliedBase, ...] = ()

    def find_second_phase(self, description: Mapping[str, Any]) -> SuppliedBase | None:
        """Returns the model that was trained on top of this one as the job `description` would be."""
        for phase in self.second_phases:
            if all(phase.description[name] == description[name] for name in _SECOND_PHASE_FIELDS):
                return phase
        return None

    def list_conflicts(self, values: Mapping[str, Any]) -> list[str]:
        """Returns the keys whose `values` differ from those that the model was trained with."""
        return [key for key, value in self.settings.items() if values.get(key, value) != value]

    def check_settings(self, method_name: str, values: Mapping[str, Any]) -> None:
        if conflicts := self.list_conflicts(values):
            key = conflicts[0]
            raise InputError(
                f"{method_name} has {key}={values[key]}, but the base model {self.location} has "
                f"{self.settings[key]}, and is not trained again. "
                "Change the setting, --methods or --base-model."
            )

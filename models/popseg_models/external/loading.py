"""From an external method's source to its spec."""

from bdb import BdbQuit
from dataclasses import replace
from functools import cache
from types import ModuleType

from popseg_models.components import BASE_SPECS, EXTERNAL_BACKBONES, UPDATE_SPECS, register_components
from popseg_models.external.source import MethodError, MethodSource, import_source, locate_external_error
from popseg_models.methods.table import DEFAULT_METHOD, METHODS
from popseg_models.spec import BaseSpec, MethodSpec, UpdateSpec


@cache
def load_method(source: MethodSource) -> MethodSpec:
    """Executes `source`, and makes its components available to this process's jobs and models."""
    try:
        module = import_source(source)
    except BdbQuit:
        raise
    except Exception as error:
        location = locate_external_error(error) or source.files[0].path
        raise MethodError(f"{location}: {type(error).__name__}: {error}") from error
    spec = getattr(module, "METHOD", None) or _infer_spec(module, source)
    if not isinstance(spec, MethodSpec):
        raise MethodError(f"METHOD in {source.files[0].path} is a {type(spec).__name__}, not a MethodSpec")
    spec = _name_components(spec, source)
    register_components(spec)
    return spec


def _infer_spec(module: ModuleType, source: MethodSource) -> MethodSpec:
    """Returns the spec that `build`, `adapt`, `Options`, `build_backbone` and `INCREMENTAL` imply."""
    from popseg_models.head import Head  # Imports PyTorch, as the module has.

    build, adapt, options, backbone = (
        getattr(module, name, None) for name in ("build", "adapt", "Options", "build_backbone")
    )
    if not (build or adapt or backbone):
        raise MethodError(f"{source.files[0].path} defines none of adapt, build, build_backbone and METHOD")
    default = METHODS[DEFAULT_METHOD]
    spec = MethodSpec(source.name, default.base, default.update, backbone=backbone)
    if build:
        base = BaseSpec(build)
        spec = replace(spec, base=replace(base, options=options) if options and not adapt else base)
    if not (factory := adapt or build):
        return spec
    heads = [factory] if isinstance(factory, type) else vars(module).values()
    fits_supports = any(
        isinstance(head, type) and issubclass(head, Head) and head.register is not Head.register
        for head in heads
    )
    update = UpdateSpec(
        "fit" if fits_supports else "gradient",
        adapt,
        options=options if adapt else None,
        incremental=getattr(module, "INCREMENTAL", False),
    )
    return replace(spec, update=update)


def _name_components(spec: MethodSpec, source: MethodSource) -> MethodSpec:
    """Names each component that is not built in after the source's digest, which thereby enters keys."""
    name = f"{source.name}@{source.digest}"

    def name_base(base: BaseSpec, suffix: str = "") -> BaseSpec:
        if BASE_SPECS.get(base.name) is base:
            return base
        return replace(base, name=name + suffix, parent=base.parent and name_base(base.parent, "/parent"))

    update = spec.update
    has_code = update and (update.adapt or update.initialize_from_replay)
    if update and has_code and UPDATE_SPECS.get(update.name) is not update:
        update = replace(update, name=name, section=update.section or source.name)
    settings = dict(spec.settings)
    if spec.backbone:
        EXTERNAL_BACKBONES[name] = spec.backbone
        settings |= {"encoder.backbone": name, "encoder.weights": "random"}
    return replace(spec, base=name_base(spec.base), update=update, settings=settings)

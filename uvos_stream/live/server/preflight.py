"""Validation of settings before the server starts."""

from dataclasses import dataclass

from uvos_stream.crf.postprocess import check_backend
from uvos_stream.live.recording.recorder import validate_output_uri
from uvos_stream.live.server.settings import ServeSettings
from uvos_stream.masks.writer import build_file_metadata
from uvos_stream.models.file import ModelFile, find_model
from uvos_stream.models.load import require_instance_model
from uvos_stream.models.part_prompts import validate_text_prompts
from uvos_stream.models.text_matcher import prepare_text_prompts
from uvos_stream.settings import Settings


@dataclass(frozen=True)
class CheckedSettings:
    settings: ServeSettings
    """The settings with an absolute `record.out`, since replicas run in another directory."""
    mask_settings: Settings
    """The settings that determine masks. They contain no password, so files can store them."""
    model: ModelFile
    metadata: dict[str, str]


def check_settings(settings: ServeSettings) -> CheckedSettings:
    """Resolve the model and output of `settings` and return the result, or raise `UsageError`."""
    check_backend(settings.crf)
    validate_text_prompts(settings.find)
    model = find_model(settings.model)
    if settings.find:
        require_instance_model(model, "--find")
        # Download the text model here, where its size is shown and no replica start-up is blocked.
        prepare_text_prompts(settings.find)
    if settings.record.out is not None:
        record_settings = settings.record.model_copy(
            update={"out": validate_output_uri(settings.record.out)}
        )
        settings = settings.model_copy(update={"record": record_settings})
    mask_settings = Settings(**{name: getattr(settings, name) for name in Settings.model_fields})
    metadata = build_file_metadata(model.weights_hash, mask_settings.model_dump(mode="json"))
    return CheckedSettings(settings, mask_settings, model, metadata)

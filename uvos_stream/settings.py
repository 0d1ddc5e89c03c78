"""The settings that affect masks, and the presets that supply values for them."""

import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from uvos_stream.config import CONFIGS_DIRECTORY, Section, build_settings, read_yaml
from uvos_stream.errors import UsageError

PRESETS = ("fast", "balanced", "best")
MAX_TEXT_PROMPTS = 100
MAX_TEXT_PROMPT_LENGTH = 100
MAX_SUBJECTS = 200
_PROMPT_SEPARATOR = re.compile(
    "[;\t\N{FULLWIDTH COMMA}\N{IDEOGRAPHIC COMMA}\N{HALFWIDTH IDEOGRAPHIC COMMA}\N{SMALL COMMA}"
    "\N{ARABIC COMMA}\N{FULLWIDTH SEMICOLON}\N{ARABIC SEMICOLON}]"
)
Fraction = Annotated[float, Field(ge=0, le=1)]


class DecodeSettings(Section):
    side: int = Field(
        default=540,
        ge=64,
        description="The maximum short side in pixels. Larger frames are downscaled to it.",
    )


class InferenceSettings(Section):
    per_second: float = Field(
        6, gt=0, description="Crop passes per second of video. Masks are propagated between them."
    )
    live_per_second: float = Field(30, gt=0, description="Crop passes per second of a live stream.")
    wide_per_second: float = Field(3, gt=0, description="Detection passes per second of video.")
    close_patches: int = Field(
        300, ge=64, le=4096, description="The size of a crop pass's view, in 14-pixel patches."
    )
    wide_patches: int = Field(
        375, ge=64, le=4096, description="The size of a detection pass's view, in patches."
    )
    margin: float = Field(
        0.08,
        ge=0,
        le=1,
        description="The padding on each side of a crop, as a fraction of the subject's size.",
    )
    agreement: float = Field(
        0.65,
        ge=0,
        le=1,
        description="Add a crop pass if the forward- and backward-warped masks have a lower IoU.",
    )
    spare: float = Field(
        0.8,
        ge=0,
        le=1,
        description="Skip a scheduled crop pass if the warped masks have a higher IoU.",
    )
    skip_unchanged: bool = Field(True, description="Reuse a mask while the frame is unchanged.")


class SubjectSettings(Section):
    presence: float = Field(
        0.5, gt=0, lt=1, description="The minimum confidence that an object is a subject."
    )
    most: int = Field(
        32,
        ge=1,
        le=MAX_SUBJECTS,
        description="The maximum number of concurrent subjects. The least prominent are omitted.",
    )


class WindowSettings(Section):
    frames: int = Field(
        7, ge=1, le=15, description="RGBL's T': the number of detection keyframes in a window."
    )
    sampling: Literal["sliding", "video"] = Field(
        "sliding", description="`video` spreads the window over the whole shot, in batch jobs."
    )
    renew: int | None = Field(
        None,
        ge=1,
        description="The interval in frames at which MANet renews its reference, besides at cuts.",
    )


class CrfSettings(Section):
    backend: Literal["fast", "dense", "none"] = Field(
        "fast", description="`fast` refines the uncertain pixels; `dense` is pydensecrf."
    )


class Settings(Section):
    """The settings that batch jobs and live streams share. Each adds sections in a subclass."""

    model: str = Field("rgbl", description="`rgbl`, `manet` or the path of a model file.")
    preset: str = Field("balanced", description="`fast`, `balanced` or `best`.")
    find: tuple[str, ...] = Field(
        (), description="Comma-separated text prompts. The objects that match are the subjects."
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        "auto", description="The inference device. `auto` selects a GPU if one is available."
    )
    roi: tuple[Fraction, Fraction, Fraction, Fraction] | None = Field(
        None, description="Search only in `[x, y, w, h]`, as fractions of the upright frame."
    )
    decode: DecodeSettings = DecodeSettings()
    looks: InferenceSettings = InferenceSettings()
    subjects: SubjectSettings = SubjectSettings()
    window: WindowSettings = WindowSettings()
    crf: CrfSettings = CrfSettings()

    @field_validator("find", mode="before")
    @classmethod
    def _split_text_prompts(cls, find: Any) -> Any:
        """Split `find` at commas and line breaks, and a single string at `_PROMPT_SEPARATOR` too.

        A table stores `find` as a list, whose items must validate to themselves.
        """
        if find is None:
            return ()
        parts = _PROMPT_SEPARATOR.split(find) if isinstance(find, str) else find
        if not isinstance(parts, Sequence | Set) or not all(
            isinstance(part, str) for part in parts
        ):
            raise ValueError("expected text prompts, as in `person, deer`. Put a number in quotes")
        text_prompts = [
            " ".join(prompt.split())
            for part in parts
            for prompt in ",".join(part.splitlines()).split(",")
        ]
        text_prompts = list(dict.fromkeys(filter(None, text_prompts)))
        if parts and not text_prompts:
            raise ValueError("expected a text prompt, such as person")
        if len(text_prompts) > MAX_TEXT_PROMPTS or any(
            len(prompt) > MAX_TEXT_PROMPT_LENGTH for prompt in text_prompts
        ):
            raise ValueError(
                f"expected at most {MAX_TEXT_PROMPTS} text prompts, "
                f"of at most {MAX_TEXT_PROMPT_LENGTH} characters each"
            )
        return tuple(text_prompts)

    @field_validator("roi")
    @classmethod
    def _validate_roi(cls, roi: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if roi and not (min(roi[2:]) > 0 and max(roi[0] + roi[2], roi[1] + roi[3]) <= 1 + 1e-9):
            raise ValueError("[x, y, w, h] must have an area and lie inside the frame")
        return roi

    @classmethod
    def from_layers(
        cls, config: str | Path | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Self:
        """Return the settings from the preset, overridden by the file `config`, then `overrides`.

        >>> Settings.from_layers(overrides={"preset": "fast", "crf.backend": "none"}).crf.backend
        'none'
        """
        layers = [read_yaml(config) if config else {}, overrides or {}]
        preset = build_settings(cls, *layers).preset
        if preset not in PRESETS:
            raise UsageError(f"Unknown preset {preset}. Choose one of: {', '.join(PRESETS)}.")
        return build_settings(
            cls, read_yaml(CONFIGS_DIRECTORY / "presets" / f"{preset}.yaml"), *layers
        )

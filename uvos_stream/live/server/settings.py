"""Settings of the live server."""

from pydantic import Field, field_validator, model_validator

from uvos_stream.config import Seconds, Section
from uvos_stream.errors import UsageError
from uvos_stream.live.cameras.address import RtspAddress
from uvos_stream.live.limits import LimitSettings
from uvos_stream.live.protocol import NAME_PATTERN, NAME_RULE
from uvos_stream.settings import Settings
from uvos_stream.web.guard import AccessSettings


class RecordSettings(Section):
    out: str | None = Field(None, description="The directory or bucket that rows are written to.")
    every_s: Seconds = Field(5, gt=0, le=3600, description="Interval between a stream's files.")


class CameraSettings(Section):
    allow: tuple[str, ...] = Field(
        (), description="Allowed cameras: `HOST`, `HOST:PORT` or a network (`10.1.0.0/24`)."
    )
    pull: dict[str, str] = Field(
        {}, repr=False, description="Cameras to pull at start-up, as `name: rtsp://...`."
    )

    @field_validator("pull")
    @classmethod
    def _validate_cameras(cls, cameras: dict[str, str]) -> dict[str, str]:
        for name, url in cameras.items():
            if not NAME_PATTERN.fullmatch(name):
                raise UsageError(f"Invalid name in cameras.pull. {NAME_RULE}")
            RtspAddress.from_url(url)
        return cameras


class ReplicaSettings(Section):
    min: int = Field(1, ge=1, description="Minimum number of model replicas.")
    max: int | None = Field(
        None,
        ge=1,
        description="Maximum number of replicas. Default: the GPU count, or else the core count.",
    )
    streams: int | None = Field(
        None, ge=1, description="Streams per replica. Default: 8 on a GPU, 1 on a CPU."
    )

    @model_validator(mode="after")
    def _validate_range(self) -> ReplicaSettings:
        if self.max and self.max < self.min:
            raise ValueError("max must be at least min")
        return self


class ServeSettings(Settings):
    """All settings of `uvos serve` and `serve deploy`."""

    limits: LimitSettings = LimitSettings()
    record: RecordSettings = RecordSettings()
    cameras: CameraSettings = CameraSettings()
    access: AccessSettings = AccessSettings()
    replicas: ReplicaSettings = ReplicaSettings()

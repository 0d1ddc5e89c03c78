"""The deployment that stores the pulled cameras, so that a replacement gateway resumes them."""

from uvos_stream.actors.live.base import prepare_replica


class CameraRegistry:
    """Stores the pickled camera addresses in memory only, because they may contain passwords."""

    def __init__(self) -> None:
        prepare_replica()
        self._time_ns = 0
        self._pickled_cameras = b""

    async def set_cameras(self, time_ns: int, pickled_cameras: bytes) -> None:
        """Store `pickled_cameras` if `time_ns` is the latest, as calls may arrive out of order."""
        if time_ns > self._time_ns:
            self._time_ns = time_ns
            self._pickled_cameras = pickled_cameras

    async def get_cameras(self) -> bytes:
        return self._pickled_cameras

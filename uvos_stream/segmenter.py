"""In-process segmentation of frames from memory, with no Ray, server or files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from uvos_stream.crf.postprocess import check_backend
from uvos_stream.errors import UsageError
from uvos_stream.hints import Hint, Rle
from uvos_stream.live.request import FrameRequest, HintRequest, LiveFrame
from uvos_stream.live.server.clock import FrameClock
from uvos_stream.live.server.history import MAX_RETAINED_IDS
from uvos_stream.live.stream_tracker import StreamTracker
from uvos_stream.masks.id_assignment import IdAssigner
from uvos_stream.masks.row import MaskRow
from uvos_stream.models.file import find_model
from uvos_stream.models.load import load_runtime
from uvos_stream.models.part_prompts import validate_text_prompts
from uvos_stream.settings import Settings
from uvos_stream.video.image import to_decoded_image

VIDEO_NAME = "memory"


class Segmenter:
    """The live tracker in the calling process, which segments the frames of one video in order.

    Args:
        model: `rgbl` (the default), `manet` or the path of a model file.
        preset: `fast`, `balanced` (the default) or `best`.
        find: Text prompts, as a sequence or a comma-separated string. The objects that match them
            are the subjects. By default, subjects are selected automatically.
        settings: Overrides, with the keys of `--set`. `model`, `preset` and `find` take precedence.
        threads: The number of CPU threads for inference. The default is one for each usable core.

    Attributes:
        settings: The validated settings.
        left_out: Whether any frame of the current video had more subjects than `subjects.most`.

    Raises:
        UsageError: A setting, a text prompt or the model file is invalid.

    Example:
        >>> import av
        >>> import uvos_stream as uvos
        >>> segmenter = uvos.Segmenter(preset="fast")
        >>> with av.open("clip.mp4") as container:
        ...     frame = next(container.decode(video=0))
        >>> row = segmenter.segment(frame.to_ndarray(format="rgb24"), frame.time)
        >>> row.mask().shape
        (720, 1280)
    """

    def __init__(
        self,
        model: str | Path | None = None,
        preset: str | None = None,
        find: str | Sequence[str] | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        threads: int | None = None,
    ) -> None:
        named_options = {"model": model and str(model), "preset": preset, "find": find}
        overrides = {key: value for key, value in named_options.items() if value is not None}
        self.settings = Settings.from_layers(None, {**(settings or {}), **overrides})
        check_backend(self.settings.crf)
        validate_text_prompts(self.settings.find)
        self._model = find_model(self.settings.model)
        self._runtime = load_runtime(self._model, self.settings, threads or cv2.getNumberOfCPUs())
        self.reset()

    def reset(self) -> None:
        """Clear all tracks, hints and ids to start another video, without reloading the model.

        Example:
            >>> import numpy as np
            >>> import uvos_stream as uvos
            >>> segmenter = uvos.Segmenter(preset="fast")
            >>> rgb = np.zeros((90, 160, 3), np.uint8)
            >>> [segmenter.segment(rgb).frame for _ in range(2)]
            [0, 1]
            >>> segmenter.reset()
            >>> segmenter.segment(rgb).frame
            0
        """
        self._tracker = StreamTracker(self._runtime, self._model, self.settings)
        self._id_assigner = IdAssigner()
        self._clock = FrameClock()
        self._frame_count = 0
        self.left_out = False

    def segment(
        self, rgb: NDArray[np.uint8] | Image.Image | bytes, time_s: float | None = None
    ) -> MaskRow:
        """Segment the next frame of the video.

        Args:
            rgb: A `uint8` array of shape (height, width, 3) for RGB, (height, width, 4) for RGBA or
                (height, width) for grey; a PIL image; or the bytes of a JPEG, PNG or WebP file.
            time_s: The frame's timestamp in seconds. By default, frames are 1/24 s apart.

        Returns:
            The frame's row. `row.mask()` is a bool array of shape (height, width), and
            `row.subjects` has the id and the mask of each subject.

        Raises:
            InputError: `rgb` has an unsupported type, dtype or shape, or cannot be decoded.
            UsageError: `time_s` is not finite.

        Example:
            >>> import numpy as np
            >>> import uvos_stream as uvos
            >>> segmenter = uvos.Segmenter(preset="fast")
            >>> row = segmenter.segment(np.zeros((90, 160, 3), np.uint8), time_s=0.5)
            >>> row.frame, row.time_s, row.mask().shape
            (0, 0.5, (90, 160))
        """
        if time_s is not None and not math.isfinite(time_s):
            raise UsageError(f"time_s must be a number of seconds, not {time_s}.")
        image = to_decoded_image(rgb, f"Frame {self._frame_count}", self.settings.decode.side)
        _, clock_time_s = self._clock.advance_time(0, 0, time_s)
        frame_time_s = clock_time_s if time_s is None else float(time_s)
        frame = LiveFrame(self._frame_count, frame_time_s, clock_time_s, image)
        response = self._tracker.process_frame(FrameRequest(VIDEO_NAME, frame))
        self._frame_count += 1
        self.left_out |= response.is_truncated
        self._id_assigner.retain_recent_keys(MAX_RETAINED_IDS)
        return self._id_assigner.assign_ids(response.row)

    def hint(
        self,
        id: int,
        *,
        points: ArrayLike | None = None,
        not_points: ArrayLike | None = None,
        box: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        label: str | None = None,
        remove: bool = False,
        automatic: bool | None = None,
    ) -> MaskRow:
        """Select, correct, label or remove the subject `id` in the last frame.

        After a hint selects an object, the hinted objects are the only subjects, unless `automatic`
        retains the others. Coordinates are in pixels of the full frame.

        Args:
            id: The subject's id, from 1 to 1,000,000.
            points: Up to 64 (x, y) points on the object, with shape (n, 2) or (2,).
            not_points: Up to 64 (x, y) points off the object, with shape (n, 2) or (2,).
            box: The object's bounding box, as (x, y, w, h).
            mask: An array of shape (height, width) that is non-zero on the object. It cannot be
                combined with `points` or `box`.
            label: The subject's label, of up to 200 characters.
            remove: Remove the object from the subjects.
            automatic: Whether to retain the automatically selected subjects. With `find`, the
                default is True, and False drops the matches of the text prompts.

        Returns:
            The updated row of the last frame.

        Raises:
            UsageError: No frame has been segmented yet, the arguments are invalid or do not fit the
                frame, or the model does not support hints.

        Example:
            >>> import av
            >>> import uvos_stream as uvos
            >>> segmenter = uvos.Segmenter(preset="fast")
            >>> with av.open("clip.mp4") as container:
            ...     row = segmenter.segment(next(container.decode(video=0)).to_image())
            >>> row = segmenter.hint(7, box=(400, 200, 400, 400), label="bird")
            >>> [(subject.id, subject.label) for subject in row.subjects]
            [(7, 'bird')]
        """
        if not self._frame_count:
            raise UsageError("A hint applies to the last frame, so call segment() first.")
        fields = {"id": id, "frame": self._frame_count - 1, "label": label, "automatic": automatic}
        for name, coordinates in (("points", points), ("not_points", not_points)):
            if coordinates is not None and np.size(coordinates := np.asarray(coordinates, object)):
                fields[name] = np.atleast_2d(coordinates).tolist()
        if mask is not None and np.ndim(mask) != 2:
            raise UsageError(f"mask must have the shape (height, width), not {np.shape(mask)}.")
        region_fields = {
            "box": None if box is None else np.ravel(box).tolist(),
            "mask": None if mask is None else Rle.from_mask(np.asarray(mask) != 0),
        }
        hint = Hint.from_fields(fields | region_fields | {"remove": remove}, "Invalid hint")
        self._tracker.apply_hint(HintRequest(hint, self._id_assigner.find_key(hint.id)))
        for hint_id in self._tracker.snapshot.hints:
            self._id_assigner.reserve_id(hint_id)
        return self._id_assigner.assign_ids(self._tracker.build_row(), is_same_frame=True)

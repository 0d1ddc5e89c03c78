"""Background tasks that continue after their request: a correction, an undo or an export."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Literal

from uvos_stream.errors import UvosError
from uvos_stream.export.progress import ProgressCallback

log = logging.getLogger(__name__)


@dataclass
class BackgroundTask:
    kind: Literal["apply", "undo", "export"]
    video: str
    state: Literal["running", "stopping", "done", "stopped", "failed"] = "running"
    completed_count: int = 0
    total_count: int = 0
    unit: str = ""
    message: str = ""

    @property
    def is_active(self) -> bool:
        return self.state in ("running", "stopping")

    def start_thread(self, target: Callable[[ProgressCallback], str]) -> threading.Thread:
        """Run `target` on a new thread and return the thread. Its result becomes `message`."""
        thread = threading.Thread(target=self._run_target, args=[target], daemon=True)
        thread.start()
        return thread

    def request_stop(self) -> None:
        """Cancel the task at its next progress update."""
        if self.state == "running":
            self.state = "stopping"

    def _update_progress(self, completed_count: int, total_count: int, unit: str) -> None:
        if self.state == "stopping":
            raise CancelledError
        self.completed_count = completed_count
        self.total_count = total_count
        self.unit = unit

    def _run_target(self, target: Callable[[ProgressCallback], str]) -> None:
        try:
            self.message = target(self._update_progress)
            self.state = "done"
        except CancelledError:
            self.message = "Stopped."
            self.state = "stopped"
        except UvosError as error:
            self.message = str(error)
            self.state = "failed"
        except Exception:
            log.exception("The %s of %s failed.", self.kind, self.video)
            self.message = "The task failed. See the output of `uvos view`."
            self.state = "failed"

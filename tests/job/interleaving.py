"""A deterministic scheduler that interleaves writers at single storage operations on a disk."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from uvos_stream.job import input_queue
from uvos_stream.storage.disk import DiskStore

READ_METHODS = ("get_file_info", "list_page", "read_bytes", "read_with_version", "read_range")
MUTATING_METHODS = ("write_bytes", "replace_version", "copy_file", "delete_file", "delete_version")


class SimulatedKill(BaseException):
    """A simulated process kill, which `except Exception` handlers do not catch."""


class Scheduler:
    """A cooperative scheduler that runs one writer thread at a time.

    Before each storage operation it calls `choose_action(writer_index, is_mutation)`, which returns
    "run", "switch" or "kill". After each mutation it calls `check_invariants()`.
    """

    def __init__(self, choose_action, check_invariants):
        self._choose_action = choose_action
        self._check_invariants = check_invariants
        self._thread_state = threading.local()
        self._is_in_operation = False

    def run_writers(self, writers):
        """Call each of `writers`, and return their results. A killed writer's result is None."""
        self._runnable_indices = list(range(len(writers)))
        self._semaphores = [threading.Semaphore(index == 0) for index in self._runnable_indices]
        self._killed_indices = set()
        with ExitStack() as stack:
            self._install_patches(stack)
            with ThreadPoolExecutor(len(writers)) as pool:
                return list(pool.map(self._run_writer, range(len(writers)), writers))

    def _install_patches(self, stack):
        def copy_file(disk, source, target):
            disk.write_bytes(target, Path(source).read_bytes(), replace=True)

        def move_file(disk, source, target):  # A bucket's move is a copy and then a delete.
            disk.copy_file(source, target)
            disk.delete_file(source)

        def list_page(*arguments, list_page_lazily=DiskStore.list_page):
            return iter(list(list_page_lazily(*arguments)[0])), None

        def create_inline_thread(target, args, daemon):
            return SimpleNamespace(start=lambda: target(*args))

        methods = vars(DiskStore) | {"copy_file": copy_file, "list_page": list_page}
        wrappers = {
            name: self._wrap_operation(methods[name], name in MUTATING_METHODS)
            for name in READ_METHODS + MUTATING_METHODS
        }
        stack.enter_context(patch.multiple(DiskStore, create=True, move_file=move_file, **wrappers))
        inline_threading = SimpleNamespace(Thread=create_inline_thread, Event=threading.Event)
        stack.enter_context(patch.object(input_queue, "threading", inline_threading))
        stack.enter_context(patch.object(os, "fsync", lambda _: None))

    def _wrap_operation(self, operation, is_mutation):
        def run_operation(*arguments, **options):
            index = getattr(self._thread_state, "index", None)
            is_input = getattr(arguments[1], "uri", arguments[1]).endswith(".mp4")
            if index is None or is_input or self._is_in_operation:
                return operation(*arguments, **options)
            action = (
                "kill" if index in self._killed_indices else self._choose_action(index, is_mutation)
            )
            if action == "kill":
                self._killed_indices.add(index)
                raise SimulatedKill
            if action == "switch":
                self._wake_next_writer(index)
                self._semaphores[index].acquire()
            self._is_in_operation = True
            try:
                result = operation(*arguments, **options)
                if is_mutation:
                    self._check_invariants()
                return result
            finally:
                self._is_in_operation = False

        return run_operation

    def _run_writer(self, index, writer):
        self._semaphores[index].acquire()
        self._thread_state.index = index
        try:
            with suppress(SimulatedKill):
                return writer()
        finally:
            self._thread_state.index = None
            self._runnable_indices.remove(index)
            self._wake_next_writer(index)

    def _wake_next_writer(self, index):
        if self._runnable_indices:
            next_index = min(
                self._runnable_indices, key=lambda candidate: (candidate <= index, candidate)
            )
            self._semaphores[next_index].release()

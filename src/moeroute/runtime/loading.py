"""Imports and compilations that happen on first use."""

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Result = TypeVar("Result")

_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):  # Or a child could inherit the work half done, and its locks held.
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_renew_lock
    )


def uninterrupted(work: Callable[[], Result]) -> Result:
    """Do `work`, one at a time, where Ctrl-C ends the wait for it but not the work itself.

    An import that is cut short leaves a package that cannot be imported again. Signals reach only the main thread.
    """
    if threading.current_thread() is not threading.main_thread() or sys.is_finalizing():  # No thread starts then.
        with _lock:
            return work()
    outcome: Future[Result] = Future()

    def report() -> None:
        try:
            outcome.set_result(uninterrupted(work))
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=report, name="moeroute loader")
    worker.start()
    worker.join()
    return outcome.result()


def import_module(name: str) -> ModuleType:
    return uninterrupted(lambda: importlib.import_module(name))


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Give `callback` a module as soon as anyone imports it, for one that is too slow to import just in case."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportHook(name, callback))


class _ImportHook:
    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self.name, self.callback, self.is_searching = name, callback, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:  # It is not installed, or is only a folder of that name.
            return spec
        execute = spec.loader.exec_module

        def execute_and_report(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve a whole archive.
                self.callback(module)

        spec.loader.exec_module = execute_and_report
        return spec

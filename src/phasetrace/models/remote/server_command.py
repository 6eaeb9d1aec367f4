"""A server that is started for each checkpoint, and ended afterwards."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import IO, Annotated, Any

import psutil
from pydantic import Field

from phasetrace.console import log
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.remote.server import Server, ServerError
from phasetrace.runs.records import digest
from phasetrace.settings import ValidatedSettings

_SECONDS_TO_END = 30
_LINES_SHOWN = 5


@dataclass(eq=False)
class ServerCommand(ValidatedSettings):
    """`command` is such as `vllm serve {model} --port {port}`. It is split into arguments first, and no shell runs it.

    `model` is the server's name for the checkpoint, if that is not its folder. `timeout` is the seconds it may take to
    start.
    """

    command: str | Sequence[str] = field(repr=False)
    _: KW_ONLY
    model: str | None = None
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    timeout: Annotated[float, Field(gt=0)] = 1800

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._words = shlex.split(self.command) if isinstance(self.command, str) else list(self.command)
        except ValueError as error:
            raise InputError(f"The server's command cannot be split into arguments: {error}.") from None
        if not all(any(place in word for word in self._words) for place in ("{model}", "{port}")):
            raise InputError("The server's command needs {model} and {port}: 'vllm serve {model} --port {port}'.")
        if not shutil.which(self._words[0]):
            raise InputError(
                f"There is no program {self._words[0].partition('=')[0]!r:.60}. No shell runs the server's command, so "
                "set variables before phasetrace."
            )

    @property
    def _label(self) -> str:
        """Its arguments may hold a key, so a run keeps only their digest."""
        return f"{Path(self._words[0]).name} (command {digest(self._words)[:8]})"

    @contextmanager
    def _running(self, folder: Path) -> Iterator[tuple[Server, str]]:
        """The server once it answers, and its name for the model in the folder."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def filled(word: str) -> str:
            return re.sub(r"\{(model|port)\}", lambda found: str(folder if found[1] == "model" else port), word)

        log.info("  Starting %s.", Path(self._words[0]).name)
        with tempfile.TemporaryFile() as output, _ending_on_signals() as is_ending:
            # In a session of its own, so that Ctrl-C reaches us first, and all of its workers can be found.
            how: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(list(map(filled, self._words)), start_new_session=True, **how)
            try:
                server = Server(f"http://127.0.0.1:{port}/v1", concurrency=self.concurrency)
                listed = self._wait(server, process, output)
                # It was given one model, whatever it calls that.
                is_renamed = len(listed) == 1 and str(folder) not in listed and not server._loads_by_name(str(folder))
                yield server, filled(self.model or (listed[0] if is_renamed else "{model}"))
            except ServerError as error:
                # The next checkpoint gets a new one.
                raise CheckpointError(f"{error} {self._last_words(output)}") from error
            finally:
                is_ending.set()
                _end(process)

    def _wait(self, server: Server, process: subprocess.Popen[bytes], output: IO[bytes]) -> list[str]:
        deadline = time.monotonic() + self.timeout
        while process.poll() is None and time.monotonic() < deadline:
            if (names := server._models_if_up()) is not None:
                return names
            time.sleep(0.25)
        late = f"did not answer within {self.timeout:g} s"
        fault = late if process.returncode is None else f"ended with status {process.returncode}"
        raise CheckpointError(f"Its server {fault}. {self._last_words(output)}")

    def _last_words(self, output: IO[bytes]) -> str:
        output.seek(max(0, os.fstat(output.fileno()).st_size - 2000))
        said = " | ".join(output.read().decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:])
        # Servers repeat their arguments as they start.
        for word in (one.partition("=")[2] or self._words[at + 1] for at, one in _secret_options(self._words)):
            said = said.replace(word, "…")
        return f"It said last: {said or 'nothing'}"


def _secret_options(words: list[str]) -> list[tuple[int, str]]:
    named = [(at, one) for at, one in enumerate(words) if re.match(r"--[\w-]*(key|token|secret|password)(=.|$)", one)]
    return [(at, one) for at, one in named if "=" in one or at + 1 < len(words)]


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its workers, which hold the GPU's memory that the next checkpoint needs."""
    family = []
    for one in psutil.process_iter():
        with suppress(OSError, AttributeError):
            family += [one] * (os.getsid(one.pid) == process.pid)
    if process.poll() is None:
        with suppress(psutil.Error):
            family += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    try:
        for one in set(family):
            with suppress(psutil.Error):
                one.terminate()
        _wait_for(family, _SECONDS_TO_END)
    finally:
        for one in set(family):
            with suppress(psutil.Error):
                one.kill()
        process.wait()


def _wait_for(family: list[psutil.Process], seconds: float) -> None:
    """An orphan that has ended stays a zombie where nothing adopts it, as in many containers."""

    def is_alive(one: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return bool(one.is_running() and one.status() != psutil.STATUS_ZOMBIE)
        return False

    deadline = time.monotonic() + seconds
    while any(map(is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)


@contextmanager
def _ending_on_signals() -> Iterator[threading.Event]:
    """A scheduler's SIGTERM or a closed terminal would otherwise end this process and leave the server running.

    Once the event is set, by the first signal or by the caller, further ones wait until the server has been ended.
    """
    is_ending, held = threading.Event(), list[int]()

    def handle(kind: int, _: Any) -> None:
        if is_ending.is_set():
            held.append(kind)
            return
        is_ending.set()
        raise KeyboardInterrupt

    kinds = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main, usual = threading.current_thread() is threading.main_thread(), (signal.SIG_DFL, signal.default_int_handler)
    before = {kind: signal.signal(kind, handle) for kind in kinds if is_main and signal.getsignal(kind) in usual}
    try:
        yield is_ending
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
    if held:
        raise KeyboardInterrupt

"""Start a server for each checkpoint with the user's command, and stop it afterwards."""

import os
import re
import shlex
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import IO, Annotated, Any

import psutil
from pydantic import Field

from phasetrace.console import log
from phasetrace.errors import CheckpointError, InputError
from phasetrace.models.remote.server import Server, ServerError
from phasetrace.runs.records import digest
from phasetrace.settings import ValidatedSettings

_SHUTDOWN_SECONDS = 30
_LINES_SHOWN = 5
# The value of `--api-key VALUE` or `--api-key=VALUE`, among arguments that each follow a NUL.
_SECRET_OPTION = re.compile(r"\0--[\w-]*(?:key|token|secret|password)(?=[=\0]([^\0]+))")


@dataclass(eq=False)
class ServerCommand(ValidatedSettings):
    """A command that starts an OpenAI-compatible server for each checkpoint. Give it to `trace` as `server`.

    Args:
        command: A string such as `vllm serve {model} --port {port}`, or a list of arguments. No shell runs it.
        model: The server's name for the checkpoint, if that is not the path that `{model}` stands for.
        concurrency: The most requests to send at once.
        timeout: The seconds that the server may take to start.
    """

    command: str | Sequence[str] = field(repr=False)
    _: KW_ONLY
    model: str | None = None
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 32
    timeout: Annotated[float, Field(gt=0)] = 1800

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            self._arguments = shlex.split(self.command) if isinstance(self.command, str) else list(self.command)
        except ValueError as error:
            raise InputError(f"The server's command cannot be split into arguments: {error}.") from None
        if not all(placeholder in " ".join(self._arguments) for placeholder in ("{model}", "{port}")):
            raise InputError("The server's command needs {model} and {port}: 'vllm serve {model} --port {port}'.")
        if not shutil.which(self._arguments[0]):
            raise InputError(
                f"There is no program {self._arguments[0].partition('=')[0]!r:.60}. No shell runs the server's "
                "command, so set variables before phasetrace."
            )

    @property
    def label(self) -> str:
        """The program's name and a digest of the command. A run stores only this, since arguments may hold a key."""
        return f"{Path(self._arguments[0]).name} (command {digest(self._arguments)[:8]})"

    @contextmanager
    def running(self, folder: Path) -> Iterator[tuple[Server, str]]:
        """Start the server on the model in `folder`. Once it answers, yield it and its name for the model."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]

        def filled(argument: str) -> str:
            return re.sub(r"\{(model|port)\}", lambda match: str(folder if match[1] == "model" else port), argument)

        log.info("  Starting %s.", Path(self._arguments[0]).name)
        with tempfile.TemporaryFile() as output, _interrupt_on_signals() as is_stopping:
            # In a session of its own, so that Ctrl-C reaches us first, and all of its workers can be found.
            command = list(map(filled, self._arguments))
            process = Popen(command, stdin=DEVNULL, stdout=output, stderr=output, start_new_session=True)
            try:
                server = Server(f"http://127.0.0.1:{port}/v1", concurrency=self.concurrency)
                names = self._wait_until_up(server, process, output)
                # It was given one model, whatever it calls that.
                is_renamed = len(names) == 1 and str(folder) not in names and not server.loads_by_name(str(folder))
                yield server, filled(self.model or (names[0] if is_renamed else "{model}"))
            except ServerError as error:
                # The next checkpoint gets a new one.
                raise CheckpointError(f"{error} {self._output_tail(output)}") from error
            finally:
                is_stopping.set()
                _stop_server(process)

    def _wait_until_up(self, server: Server, process: Popen[bytes], output: IO[bytes]) -> list[str]:
        deadline = time.monotonic() + self.timeout
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(ServerError):
                if (names := server.list_models()) is not None:
                    return names
            time.sleep(0.25)
        late = f"did not answer within {self.timeout:g} s"
        fault = late if process.returncode is None else f"ended with status {process.returncode}"
        raise CheckpointError(f"Its server {fault}. {self._output_tail(output)}")

    def _output_tail(self, output: IO[bytes]) -> str:
        """Return a sentence with the server's last lines of output, and no secret from its arguments."""
        output.seek(max(0, os.fstat(output.fileno()).st_size - 2000))
        tail = " | ".join(output.read().decode(errors="replace").strip().splitlines()[-_LINES_SHOWN:])
        # Servers repeat their arguments as they start.
        for secret in _SECRET_OPTION.findall("\0" + "\0".join(self._arguments)):
            tail = tail.replace(secret, "…")
        return f"It said last: {tail or 'nothing'}"


def _stop_server(server: Popen[bytes]) -> None:
    """Stop a server and its workers, which hold the GPU memory that the next checkpoint needs."""
    processes = set()
    for process in psutil.process_iter():
        # Windows has no sessions.
        with suppress(OSError, AttributeError):
            if os.getsid(process.pid) == server.pid:
                processes.add(process)
    if server.poll() is None:
        with suppress(psutil.Error):
            processes |= {psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)}
    try:
        for process in processes:
            with suppress(psutil.Error):
                process.terminate()
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        server.wait()


def _is_alive(process: psutil.Process) -> bool:
    """Return whether a process runs. In many containers an ended orphan stays a zombie, which psutil would wait for."""
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


@contextmanager
def _interrupt_on_signals() -> Iterator[threading.Event]:
    """Turn SIGTERM and SIGHUP into `KeyboardInterrupt`, so that they do not leave the server running.

    Once the yielded event is set, by the first signal or by the caller, further signals wait until the block has ended.
    """
    is_stopping, deferred = threading.Event(), list[int]()

    def handle(number: int, _: Any) -> None:
        if is_stopping.is_set():
            deferred.append(number)
            return
        is_stopping.set()
        raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    is_main, usual = threading.current_thread() is threading.main_thread(), (signal.SIG_DFL, signal.default_int_handler)
    before = {
        number: signal.signal(number, handle) for number in numbers if is_main and signal.getsignal(number) in usual
    }
    try:
        yield is_stopping
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if deferred:
        raise KeyboardInterrupt

"""The options with which `evaluate` and `forecast` sample from an inference server, such as vLLM."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import phasetrace
from phasetrace.cli.options import option
from phasetrace.errors import InputError

_option = partial(option, panel="Inference server")


@dataclass(kw_only=True)
class ServerOptions:
    """The options that name a running inference server, or a command that starts one."""

    server: Annotated[str | None, _option("--server URL", "Sample from this OpenAI-compatible URL, up to /v1.")] = None
    serve: Annotated[
        str | None,
        _option("--serve COMMAND", "Start a server for each checkpoint, as in 'vllm serve {model} --port {port}'."),
    ] = None
    server_model: Annotated[
        str | None,
        _option("--server-model NAME", "The server's name for the model, as in lora-{step}. Default: MODEL."),
    ] = None
    concurrency: Annotated[int | None, _option("--concurrency N", "Requests to send at a time. Default: 32.")] = None

    def parse(self) -> "phasetrace.Server | phasetrace.ServerCommand | None":
        """Return the server that these options describe, or None to sample in this process."""
        if self.server is not None and self.serve is not None:
            raise InputError("Give --server for one that is running, or --serve to start one, and not both.")
        if self.server is None and self.serve is None:
            if self.server_model or self.concurrency is not None:
                raise InputError("--server-model and --concurrency go with --server or --serve.")
            return None

        concurrency = phasetrace.Server.concurrency if self.concurrency is None else self.concurrency
        if self.server is None:
            return phasetrace.ServerCommand(self.serve or "", model=self.server_model, concurrency=concurrency)
        return phasetrace.Server(self.server, model=self.server_model, concurrency=concurrency)

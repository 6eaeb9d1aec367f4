"""Two CPU processes under torchrun. A launch costs seconds, so each one runs several cases."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import torch

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def launch(*arguments, launcher=TORCHRUN):
    settings = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *launcher, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | settings, timeout=600)


def in_two_processes(function, folder):
    """What `function(folder)` returns in each."""
    ended = launch(__file__, function.__code__.co_filename, function.__name__, folder)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return [torch.load(folder / f"result-{rank}.pt", weights_only=False) for rank in range(2)]


if __name__ == "__main__":
    sys.path.remove(str(Path(__file__).parent))
    file, name, folder = sys.argv[1:]
    spec = importlib.util.spec_from_file_location("launched", file)
    spec.loader.exec_module(module := sys.modules.setdefault("launched", importlib.util.module_from_spec(spec)))
    torch.save(getattr(module, name)(Path(folder)), Path(folder) / f"result-{os.environ['RANK']}.pt")

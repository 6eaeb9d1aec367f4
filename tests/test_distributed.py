import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from phasetrace.distributed import ProcessGroup, ProcessGroupError, process_group, use_process_group
from phasetrace.recipes.framework.workspace import Workspace


def in_threads(size, work):
    """Each thread's result or error."""
    values, barrier = [None] * size, threading.Barrier(size, timeout=30)

    def member(rank):
        def exchange(value):
            values[rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        with use_process_group(ProcessGroup(rank, size, exchange)) as processes:
            return work(processes)

    with ThreadPoolExecutor(size) as pool:
        return [future.exception() or future.result() for future in [pool.submit(member, rank) for rank in range(size)]]


@given(st.lists(st.integers(1, 1000), max_size=40), st.integers(1, 9))
def test_slices_cover_every_item_once_at_about_equal_cost(costs, size):
    slices = [ProcessGroup(rank, size).local_slice(costs) for rank in range(size)]
    assert [index for part in slices for index in part] == list(range(len(costs)))
    assert all(sum(costs[index] for index in part) <= sum(costs) / size + max(costs, default=0) for part in slices)


def test_an_error_in_one_process_is_raised_in_all_even_if_it_cannot_be_sent():
    class Local(Exception):
        pass

    def work(processes):
        if processes.rank:
            raise Local(f"in {processes.rank}")

    errors = in_threads(3, lambda processes: processes.on_every_process("work", lambda: work(processes)))
    assert [str(error) for error in errors] == ["Local: in 1", "in 1", "Local: in 1"]


def test_processes_that_fall_out_of_step_say_so_and_do_not_wait():
    errors = in_threads(
        2, lambda processes: processes.collectively("all", lambda: processes.all_gather("a step", 1 / processes.rank))
    )
    assert all(isinstance(error, ProcessGroupError) for error in errors)
    assert "division by zero" in str(errors[0]) and "0 at all; 1 at a step" in str(errors[1])


@pytest.mark.parametrize(("cases", "world_size"), [(7, 1), (2, 3)])
def test_a_recipes_jobs_are_split_among_processes_or_run_by_all(tmp_path, cases, world_size):
    workspace = Workspace(tmp_path, (0,), {})
    results = in_threads(
        3,
        lambda _: workspace.map_jobs(
            lambda _, index: (index, process_group().world_size), [(index,) for index in range(cases)]
        ),
    )
    assert results == [[(index, world_size) for index in range(cases)]] * 3


def test_a_command_that_a_launched_script_runs_is_not_of_the_launch():
    launched = os.environ | {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    show = "from phasetrace.machine import launch_rank; print(launch_rank(), flush=True)"
    script = f"{show}; import subprocess, sys; subprocess.run([sys.executable, '-c', {show!r}])"
    assert subprocess.check_output([sys.executable, "-c", script], env=launched, text=True).split() == ["1", "None"]

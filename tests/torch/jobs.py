"""Real torch.distributed jobs, whose ranks are forks that meet in a file and talk on loopback."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist


def run_job(function, size=2):
    """Each rank's `function(rank)`, or the exception that it raised, or None if it died."""

    def main(rank, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        timeout = datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
        try:
            result = function(rank)
        except Exception as error:
            result = error
        Path(folder, str(rank)).write_bytes(pickle.dumps(result))

    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=main, args=(rank, folder)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        files = [Path(folder, str(rank)) for rank in range(size)]
        return [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]


def results_of(function, size=2):
    results = run_job(function, size)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results

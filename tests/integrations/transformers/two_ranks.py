"""Tensor parallelism over gloo on loopback. The test's process is rank 0, and runs this file as rank 1."""

import contextlib
import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from integrations.transformers.emulation import emulate_streams, stop_quickly
from integrations.transformers.stepped import Engine, llama


def _environment(rank):
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}


def _load_shard(folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    assert model._device_mesh.size() == 2
    return model


class Peer:
    def __init__(self, pipe, model):
        self._pipe, self._model = pipe, model

    def tell(self, method, *arguments):
        self._pipe.send((method, arguments))

    def hear(self):
        assert self._pipe.poll(120), "rank 1 does not answer"
        return self._pipe.recv()

    def start(self, mode, **options):
        self.tell("start", mode, options)
        engine = Engine(self._model, mode, peer=self, **options)
        self.hear()
        return engine


@contextlib.contextmanager
def second_rank(folder):
    llama(torch.device("cpu")).save_pretrained(folder)
    mine, theirs = Pipe()
    path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    process = subprocess.Popen(
        [sys.executable, "-m", __name__, str(folder), str(theirs.fileno())],
        env=os.environ | _environment(1) | {"PYTHONPATH": path.rstrip(os.pathsep), "OMP_NUM_THREADS": "1"},
        pass_fds=[theirs.fileno()],
    )
    theirs.close()
    try:
        assert mine.poll(120)
        mine.recv()
        with mock.patch.dict(os.environ, _environment(0)):
            yield Peer(mine, _load_shard(folder, 0))
    finally:
        process.kill()
        process.wait()
        if dist.is_initialized():
            dist.destroy_process_group()


def _follow(folder, pipe):
    patch = pytest.MonkeyPatch()
    stop_quickly(patch)
    emulate_streams(patch)
    pipe.send("imported")
    model, broken = _load_shard(folder, 1), contextlib.ExitStack()
    while True:
        (method, arguments), answer = pipe.recv(), None
        if method == "start":
            engine = Engine(model, arguments[0], **arguments[1])
        elif method == "break_guard":
            broken.enter_context(engine.break_guard())
        elif method == "stop":
            try:
                engine.stop()
                answer = engine.guard and engine.stats()
            except Exception as error:
                answer = repr(error)
            broken.close()
        else:
            getattr(engine, method)(*arguments)
        pipe.send(answer)


if __name__ == "__main__":
    _follow(sys.argv[1], Connection(int(sys.argv[2])))

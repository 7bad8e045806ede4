"""One rank's real Scheduler in this process, with ways to damage its cache."""

import os
from unittest import mock

import torch

from promises import PAGE
from sglang_engine.without_a_gpu import stand_ins


def synchronize():
    """A test's reads and writes are not on the engine's streams."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _buffers(scheduler, group):
    synchronize()
    pool = scheduler.tp_worker.model_runner.token_to_kv_pool
    if group == "drafter":
        pool = scheduler.draft_worker.draft_worker.draft_runner.token_to_kv_pool
    if hasattr(pool, "swa_kv_pool"):
        pool = (pool.full_kv_pool, pool.swa_kv_pool)[group]
    pool = getattr(pool, "full_kv_pool", pool)
    if group == 1 and hasattr(pool, "index_key_cache"):  # its scales alone
        return [each[:, -4 * pool.page_size :].view(torch.float32) for each in pool.index_k_with_scale_buffer]
    if getattr(pool, "k_scale_buffer", None):
        return pool.v_scale_buffer + pool.k_scale_buffer
    buffers = pool.kv_buffer if hasattr(pool, "kv_buffer") else pool.v_buffer + pool.k_buffer
    return [buffer.view(pool.dtype) for buffer in buffers]


def _page(buffer, page):
    if (buffer.ndim, buffer.dtype) == (2, torch.float32):  # an indexer's scales, in its longer pages
        return buffer.unflatten(1, (-1, PAGE))[divmod(page, buffer.shape[1] // PAGE)]
    return buffer[page * PAGE : (page + 1) * PAGE]


@torch.inference_mode()
def overwrite(scheduler, page, group, seed):
    """Returns what undoes it."""
    pages = [_page(buffer, page) for buffer in _buffers(scheduler, group)]
    before, generator = [each.clone() for each in pages], torch.Generator().manual_seed(seed)
    for each in pages:
        each.copy_(torch.randn(each.shape, generator=generator) * 8)
    synchronize()
    return torch.inference_mode()(lambda: [each.copy_(old) for each, old in zip(pages, before, strict=True)])


@torch.inference_mode()
def spoil_row(scheduler, slot, group):
    _buffers(scheduler, group)[0][slot, -1, -8:] = 3e4
    synchronize()


@torch.inference_mode()
def edit_state(scheduler, slot, edit):
    """`edit` gets the slot's convolution and temporal states, each by layer."""
    synchronize()
    state = scheduler.req_to_token_pool.mamba_pool.mamba_cache
    edit(state.conv[0][:, slot], state.temporal[:, slot])
    synchronize()


def add_noise(*states):
    for state in states:
        state.copy_(torch.randn(state.shape, generator=torch.Generator().manual_seed(0)) * 100)


def make_scheduler(arguments, ports, rank):
    # A plugin is loaded once in a process, so it is on for that. Each scheduler then reads its own mode.
    with mock.patch.dict(os.environ, KVCANARY="heal"):
        from sglang.srt.plugins import load_plugins

        load_plugins()
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.runtime_context import SpawnRanks, publish

    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, dp_rank=None, gpu_id=rank))
    scheduler = Scheduler(arguments, ports)
    # One of SGLang's few remote calls carries the order to the other ranks.
    type(scheduler.weight_updater).save_sharded_model = lambda _, order: (
        order["target"] == rank and overwrite(scheduler, **order["place"])
    )
    return scheduler


def serve(arguments, ports, rank, options):
    with stand_ins(options):
        make_scheduler(arguments, ports, rank).run_event_loop()


def forget_process_state():
    """SGLang expects one scheduler in a process's life."""
    from sglang.srt import distributed, runtime_context
    from sglang.srt.distributed import bootstrap

    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
    bootstrap._PARALLEL_INITIALISED = False
    runtime_context.reset_context()

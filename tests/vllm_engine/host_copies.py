"""vLLM's CPU offloading as it is, but for the copies themselves, which need CUDA or a compiled operator."""

import contextlib
from unittest import mock

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups
from vllm.v1.simple_kv_offload import worker as simple

from vllm_engine.environment import ON_GPU


class ChunkCopies(OffloadingWorker):
    def __init__(self, spec, caches):
        self._caches, self._per_chunk, self._finished = caches, spec.blocks_per_chunk, []
        self.host = [
            torch.zeros(
                spec.num_chunks * self._per_chunk, each.page_size_bytes, dtype=torch.int8, device="cpu"
            )
            for each in caches.tensors
        ]

    def _pairs(self, job, pointers, spec):
        self._finished.append(TransferResult(job, True))
        chunks, addresses = spec.block_ids.tolist(), iter(pointers.ptrs.tolist())
        for group in iter_pointer_groups(pointers, self._per_chunk):
            own, chunks = chunks[: group.n_chunks], chunks[group.n_chunks :]
            places = [chunk * self._per_chunk + nth for chunk in own for nth in range(self._per_chunk)]
            for ref in self._caches.group_data_refs[group.group_idx]:
                device = self._caches.tensors[ref.tensor_idx].tensor
                for place in places[group.skip : group.skip + group.group_size]:
                    block = (next(addresses) - device.data_ptr()) // device.stride(0)
                    yield device[block], self.host[ref.tensor_idx][place]

    def submit_store(self, job_id, device_ptrs, dst_spec):
        for device, host in self._pairs(job_id, device_ptrs, dst_spec):
            host.copy_(device)
        return True

    def submit_load(self, job_id, src_spec, device_ptrs, expedited=False):
        for device, host in self._pairs(job_id, device_ptrs, src_spec):
            device.copy_(host)
        return True

    def get_finished(self):
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids):
        pass


class BlockCopies:
    def init(self, device, host, *_):
        self._pairs = [(device[name], host[name]) for name in device]

    def launch_copy(self, sources, targets, is_store, event_idx, events_list, wait_event=None):
        for pair in self._pairs:
            source, target = pair if is_store else reversed(pair)
            target[targets] = source[sources].to(target.device)
        events_list.append((event_idx, mock.Mock()))

    def shutdown(self):
        pass


@contextlib.contextmanager
def host_copies():
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(CPUOffloadingSpec, "get_worker", lambda *args: ChunkCopies(*args))
        )
        stack.enter_context(mock.patch.object(simple, "DmaCopyBackend", BlockCopies))
        if not ON_GPU:
            no_cuda = mock.Mock(wraps=torch, int8=torch.int8, cuda=mock.Mock(), Event=mock.Mock())
            no_cuda.cuda.Stream.priority_range.return_value = 0, 0
            stack.enter_context(mock.patch.object(simple, "torch", no_cuda))
        yield


def host_memory():
    """For each tensor of the cache, the bytes `[places, page]` that the engine in this process has offloaded."""
    if ON_GPU:
        torch.cuda.synchronize()
    whole = get_kv_transfer_group()
    connector = getattr(whole, "_connectors", [whole])[-1]
    if hasattr(connector, "worker_handler"):
        return list(connector.worker_handler.cpu_kv_caches.values())
    return connector.connector_worker.worker.host


class OwnSpec(CPUOffloadingSpec):
    """A user's."""

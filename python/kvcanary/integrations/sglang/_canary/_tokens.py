"""The comparison of cached tokens with the prompt. Nothing else sees a request read all of another's prefix."""

import dataclasses
import itertools
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.kv_canary import req_to_expected_token_ids_manager as token_manager

from kvcanary.engine._upload import upload


def switch_on(config: Any, *_: Any) -> Any:
    """After `CanaryConfig.from_env`. SGLang's variable still decides, if it is set."""
    if envs.SGLANG_KV_CANARY_ENABLE_VERIFY_TOKEN_ASSERT.is_set():
        return config
    return dataclasses.replace(config, enable_verify_token_assert=True)


def snapshot(reqs: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """`compute_req_all_ids_info`: the requests' tokens end to end, and how many each has."""
    tokens = [request.origin_input_ids + request.output_ids for request in reqs]
    lengths, *parts = upload([list(map(len, tokens)), *tokens], torch.device("cpu"))
    flat = torch.cat([lengths[:0], *parts])
    return (flat.pin_memory(), lengths.pin_memory()) if torch.cuda.is_available() else (flat, lengths)


def add_to_prefill(inputs: Any, _: type, batch: Any, model_runner: Any, **__: Any) -> None:
    """After `ForwardBatch.init_new`. A hit is taken in a prefill, and a copy at every step would be slow."""
    manager = model_runner.canary_manager
    if (
        manager is not None
        and manager.config.enable_verify_token_assert
        and inputs.req_all_ids_lens is None
        and not model_runner.is_draft_worker
        and batch.forward_mode.is_extend_without_speculative()
        and len(batch.reqs) == inputs.batch_size  # a beam has more rows than requests
        and not any(request.multimodal_inputs for request in batch.reqs)  # the model rewrites placeholders
    ):
        inputs.req_all_ids_flat, inputs.req_all_ids_lens = snapshot(batch.reqs)


def populate(*, forward_batch: Any, req_to_verify_expected_tokens: torch.Tensor | None) -> None:
    """`populate_req_to_expected_token_ids`, which cannot run on a CPU."""
    table, lengths = req_to_verify_expected_tokens, forward_batch.req_all_ids_lens
    if table is None or lengths is None or not len(forward_batch.req_all_ids_flat):
        return
    (offsets,) = upload([[0, *itertools.accumulate(lengths.tolist())]], table.device)
    token_manager.launch_scatter_req_token_ids_kernel(
        flat_in=forward_batch.req_all_ids_flat.to(table.device, non_blocking=True),
        offsets=offsets,
        req_pool_indices=forward_batch.req_pool_indices.to(table.device, torch.int64),
        pool_out=table,
    )

"""Features that move KV without its records. With any of them, the canary would raise false alarms."""

from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool


def refuse_what_records_cannot_follow(pool: Any) -> None:
    parallel, speculation = context.get_parallel(), context.get_spec()
    is_latent = isinstance(getattr(pool, "full_kv_pool", pool), MLATokenToKVPool)
    transfers = context.get_disagg().disaggregation_mode != "null"
    features = {
        "MLA with --dcp-size over 1": is_latent and parallel.dcp_size > 1,
        "transfers of MLA under pipeline parallelism": is_latent and transfers and parallel.pp_size > 1,
        "HiCache, which KVCANARY=heal follows": context.get_memory().enable_hierarchical_cache,
        "speculation with a tree of drafts, which KVCANARY=heal follows": (
            speculation.speculative_algorithm is not None and (speculation.speculative_eagle_topk or 1) > 1
        ),
    }
    if named := " or ".join(name for name, is_on in features.items() if is_on):
        raise ValueError(f"the records of --kv-canary cannot follow {named}")

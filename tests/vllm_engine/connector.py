"""A user's KV connector: it keeps every full block in a dict, for an engine in this process."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

STORE = {}
"""By block hash and cache group, that group's layers."""


@dataclass
class Moves(KVConnectorMetadata):
    loads: list = field(default_factory=list)
    saves: list = field(default_factory=list)
    arriving: set = field(default_factory=set)


class DictConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        options = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._beside_steps, self._can_reset = options["beside_steps"], options["can_reset"]
        self._groups = kv_cache_config.kv_cache_groups
        self._size = self._groups[0].block_size
        self._moves, self._requests, self._starts, self._arrived = Moves(), {}, {}, set()

    def _blocks(self, request, tables, first, end):
        return [
            ((request.block_hashes[number], group), table[number])
            for group, table in enumerate(tables)
            for number in range(first, min(end, len(request.block_hashes)))
            if table[number]
        ]

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        end = first = num_computed_tokens // self._size
        usable = request.block_hashes[: (request.num_tokens - (not self._beside_steps)) // self._size]
        while end < len(usable) and all((usable[end], group) in STORE for group in range(len(self._groups))):
            end += 1
        self._starts[request.request_id] = first
        return (end - first) * self._size, self._beside_steps and end > first

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        self._requests[request.request_id] = request
        if num_external_tokens:
            first = self._starts[request.request_id]
            end = first + num_external_tokens // self._size
            self._moves.loads += self._blocks(request, blocks.get_block_ids(), first, end)
            if self._beside_steps:
                self._moves.arriving.add(request.request_id)

    def build_connector_meta(self, scheduler_output):
        for request_id, count in scheduler_output.num_scheduled_tokens.items():
            request, tables = (
                self._requests[request_id],
                scheduler_output.kv_connector_block_state.get_block_ids(request_id),
            )
            start = request.num_computed_tokens
            self._moves.saves += self._blocks(
                request, tables, start // self._size, (start + count) // self._size
            )
        moves, self._moves = self._moves, Moves()
        return moves

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def reset_cache(self):
        if not self._can_reset:
            return None
        STORE.clear()
        return True

    def register_kv_caches(self, kv_caches):
        self._layers = [[kv_caches[name] for name in group.layer_names] for group in self._groups]

    def start_load_kv(self, forward_context, **kwargs):
        moves = self._get_connector_metadata()
        for key, block in moves.loads:
            for cache, page in zip(self._layers[key[1]], STORE[key], strict=True):
                cache[block] = page
        self._arrived |= moves.arriving

    def wait_for_layer_load(self, layer_name):
        pass

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs):
        pass

    def wait_for_save(self):
        for key, block in self._get_connector_metadata().saves:
            STORE.setdefault(key, [cache[block].clone() for cache in self._layers[key[1]]])

    def get_finished(self, finished_req_ids):
        arrived, self._arrived = self._arrived, set()
        return None, arrived


class LayerwiseConnector(DictConnector):
    """A layer's pages land at the wait for it. Those of the `late` layer land at the next wait."""

    late = None

    def start_load_kv(self, forward_context, **kwargs):
        self._due = [
            (name, cache, block, page)
            for key, block in self._get_connector_metadata().loads
            for name, cache, page in zip(
                self._groups[key[1]].layer_names, self._layers[key[1]], STORE[key], strict=True
            )
        ]
        self._waited = []

    def wait_for_layer_load(self, layer_name):
        self._waited.append(layer_name)
        landed = self._waited[:-1] if f".{self.late}." in layer_name else self._waited
        for name, cache, block, page in self._due:
            if name in landed:
                cache[block] = page
        self._due = [each for each in self._due if each[0] not in landed]

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        self._due, self._waited = [], []


PARKED = {}
"""By the prefill's request id, for each group and each of its blocks, that group's layers."""


class PeerConnector(DictConnector):
    """Stands in for NIXL's, with one engine as both ends. A request that says `fails` has its load fail."""

    layers = None

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._failed = set()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self._starts[request.request_id] = num_computed_tokens // self._size
        if (request.kv_transfer_params or {}).get("do_remote_prefill"):
            return request.num_prompt_tokens - num_computed_tokens, True
        return 0, False

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            params, first = request.kv_transfer_params, self._starts[request.request_id]
            params["do_remote_prefill"] = False
            self._moves.arriving.add(request.request_id)
            for group, table in enumerate(blocks.get_block_ids()):
                for block, pages in list(zip(table, PARKED[params["parked"]][group], strict=False))[first:]:
                    self._moves.loads += [(group, block, pages, "fails" in params)] if block else []

    def build_connector_meta(self, scheduler_output):
        moves, self._moves = self._moves, Moves()
        return moves

    def request_finished_all_groups(self, request, block_ids):
        if not (request.kv_transfer_params or {}).get("do_remote_decode"):
            return False, None
        PARKED[name := request.request_id] = [
            [[cache[block].clone() for cache in caches] for block in table]
            for caches, table in zip(PeerConnector.layers, block_ids, strict=True)
        ]
        return False, {
            "do_remote_prefill": True,
            "remote_engine_id": "P",
            "remote_request_id": name,
            "parked": name,
        }

    def register_kv_caches(self, kv_caches):
        super().register_kv_caches(kv_caches)
        PeerConnector.layers = self._layers

    def start_load_kv(self, forward_context, **kwargs):
        moves = self._get_connector_metadata()
        for group, block, pages, fails in moves.loads:
            if fails:
                self._failed.add(block)
            for cache, page in zip(self._layers[group], pages, strict=True) if not fails else ():
                cache[block] = page
        self._arrived |= moves.arriving

    def get_block_ids_with_load_errors(self):
        failed, self._failed = self._failed, set()
        return failed

    def shutdown(self):
        PeerConnector.layers = None

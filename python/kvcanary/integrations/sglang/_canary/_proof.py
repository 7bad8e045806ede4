"""Start-up proofs. They go through SGLang's own modules, on tensors of their own."""

from typing import Any

import torch
from sglang.kernels.ops.activation import softcap
from sglang.kernels.ops.kv_canary.consts import RealKvHashMode
from sglang.srt.kv_canary import req_to_expected_token_ids_manager as token_manager
from sglang.srt.kv_canary.buffer_group import CanaryBufferGroup, PoolKind
from sglang.srt.kv_canary.endpoint import build_endpoints_from_group, is_sweep_tag
from sglang.srt.kv_canary.expected_inputs import ExpectedInputs
from sglang.srt.kv_canary.runner import kernel_launcher

from kvcanary import _native
from kvcanary.endpoint import CanaryDeviceState, decode_violations
from kvcanary.ops import FailReason, RealKvSource, VerifyPlan, WritePlan

_TOKENS = (11, 22)  # at slots 1 and 2
_SLOTS = 3


def prove_softcap() -> None:
    logits = torch.tensor([[-90.0, 1.0, 45.0, 7.0]], dtype=torch.float32, device="cpu")
    capped, room = 30 * torch.tanh(logits / 30), torch.zeros_like
    for got, expected in (
        (softcap.softcap_inplace_logits(logits.clone(), 30.0), capped),
        (softcap.softcap_to_float32_logits(logits.bfloat16(), 30.0, room(logits)), capped),
        (softcap.cast_to_float32_logits(logits.bfloat16(), room(logits)), logits),
        (softcap.gathered_softcap_logits(logits.view(2, 1, 2), 30.0, room(logits)), capped),
    ):
        if not torch.allclose(got, expected, rtol=1e-4):
            raise RuntimeError(f"softcap gave {got.tolist()}, not {expected.tolist()}")


def _stand_in(source: Any, device: torch.device) -> RealKvSource:
    shape = (-(-_SLOTS // source.page_size), source.page_size * source.num_bytes_per_token)
    return RealKvSource(
        tensor=torch.zeros(shape, dtype=torch.uint8, device=device),
        page_size=source.page_size,
        num_bytes_per_token=source.num_bytes_per_token,
        read_bytes=source.read_bytes,
    )


class _Rig:
    """One request of two tokens, in a pool whose sources are shaped like `k` and `v`."""

    def __init__(
        self, device: torch.device, mode: Any, k: tuple[Any, ...], v: tuple[Any, ...] | None
    ) -> None:
        self._device, self._mode = device, mode
        records = torch.zeros(4, _SLOTS, _native.RECORD_BYTES, dtype=torch.uint8, device=device)
        group = CanaryBufferGroup(
            kind=PoolKind.FULL,
            k_head=records[0],
            k_tail=records[1],
            v_head=None if v is None else records[2],
            v_tail=None if v is None else records[3],
            real_kv_sources_k=tuple(_stand_in(source, device) for source in k),
            real_kv_sources_v=tuple(_stand_in(source, device) for source in v or ()),
            swa_index_lut=None,
            kv_token_id_vs_position_offset=0,
        )
        self._state = CanaryDeviceState.allocate(ring_capacity=16, device=device)
        self.endpoints = [
            endpoint
            for endpoint in build_endpoints_from_group(group=group, device_state=self._state)
            if not is_sweep_tag(endpoint.kernel_kind)
            and kernel_launcher.passes_v_half_gate(endpoint.kernel_kind)
        ]

    def _tensor(self, *values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    def step(self, *, cached: int, believed: tuple[int, ...] = _TOKENS) -> set[tuple[int, int, int]]:
        """Verify `cached` tokens and write the rest. Returns each violation's tag, slot and reasons."""
        request, count = self._tensor(1), len(_TOKENS)
        slot_table = self._tensor(0, 0, 1, 2).view(2, count).int()
        token_table = torch.zeros_like(slot_table)
        token_manager.launch_scatter_req_token_ids_kernel(
            flat_in=self._tensor(*believed),
            offsets=self._tensor(0, count),
            req_pool_indices=request,
            pool_out=token_table,
        )
        verify_plan = VerifyPlan.allocate(verify_capacity=count, device=self._device)
        write_plan = WritePlan.allocate(write_req_capacity=1, device=self._device)
        kernel_launcher.launch_canary_plan_kernels(
            verify_plan_out=verify_plan,
            write_plan_out=write_plan,
            req_pool_indices=request,
            prefix_lens=self._tensor(cached),
            extend_seq_lens=self._tensor(count - cached),
            req_to_token=slot_table,
            swa_window_size=0,
            full_to_swa_index_mapping=None,
            verify_capacity=count,
            req_to_verify_expected_tokens=token_table,
            req_to_verify_expected_tokens_valid_lens=self._tensor(count),
            kv_token_id_vs_position_offset=0,
        )
        log = self._state.violation_log
        log.violation_write_index.zero_()
        tokens, positions = self._tensor(*_TOKENS[cached:]), self._tensor(*range(cached, count))
        for endpoint in self.endpoints:
            endpoint.launch_per_forward(
                verify_plan=verify_plan,
                write_plan=write_plan,
                input_ids=tokens,
                positions=positions,
                out_cache_loc=positions + 1,
                enable_write_input_assert=False,
                enable_verify_token_assert=True,
                expected_inputs=ExpectedInputs(tokens=tokens, positions=positions),
                violation_log=log,
                real_kv_hash_mode=self._mode,
            )
        return {(row.tag, row.slot, row.reasons) for row in decode_violations(log).violations}


def _expect(case: str, got: set[tuple[int, int, int]], expected: set[tuple[int, int, int]]) -> None:
    if got != expected:
        raise RuntimeError(f"{case} gave the violations {sorted(got)}, not {sorted(expected)}")


def prove_faults_are_seen(
    device: torch.device, mode: Any, k: tuple[Any, ...], v: tuple[Any, ...] | None, *, compares_tokens: bool
) -> None:
    """A healthy request is silent. A bit in each half's last source is reported, and so is a wrong token."""
    rig = _Rig(device, mode, k, v)
    _expect("a healthy request", rig.step(cached=0) | rig.step(cached=2), set())
    if compares_tokens:
        wrong_token = {(each.kernel_kind, 2, int(FailReason.VERIFY_TOKEN_MISMATCH)) for each in rig.endpoints}
        _expect("a wrong token", rig.step(cached=2, believed=(_TOKENS[0], 99)), wrong_token)
    hashing = [endpoint for endpoint in rig.endpoints if endpoint.real_kv_sources]
    for endpoint in hashing:
        source = endpoint.real_kv_sources[-1]
        source.tensor.view(-1)[source.num_bytes_per_token + source.read_bytes - 1] ^= 1
    flipped = {(each.kernel_kind, 1, int(FailReason.VERIFY_REAL_KV_HASH_MISMATCH)) for each in hashing}
    _expect("a flipped bit", rig.step(cached=2), flipped)


def prove_launchers() -> None:
    """On the CPU, since most of SGLang's processes must never touch a GPU."""
    source = RealKvSource(tensor=torch.empty(0), page_size=1, num_bytes_per_token=32, read_bytes=32)
    prove_faults_are_seen(torch.device("cpu"), RealKvHashMode.ALL, (source,), (source,), compares_tokens=True)

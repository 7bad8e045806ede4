"""The two kernels of SGLang's Triton attention in plain torch, since Triton's interpreter takes minutes.

SGLang's own attention for the CPU cannot speculate, and reads a window pool through the full pool's slots.
"""

import torch


def _attend(queries, keys, values, seen, scale):
    repeats = queries.shape[1] // keys.shape[1]
    keys, values = (each.float().repeat_interleave(repeats, dim=1) for each in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), values)


def _rows(buffer, slots):
    return buffer.reshape(-1, *buffer.shape[-2:])[slots].float()


def decode(queries, keys, values, out, starts, slots, _logits, _lse, _splits, _most_splits, scale, *_, **__):
    for row in range(len(queries)):
        own = slots[starts[row] : starts[row + 1]]
        seen = torch.ones(1, len(own), dtype=torch.bool)
        out[row] = _attend(queries[row, None], _rows(keys, own), _rows(values, own), seen, scale)[0]


def extend(
    queries, new_keys, new_values, out, keys, values, query_starts, starts, slots, masks, _causal, mask_starts,
    _longest, _key_scale, _value_scale, sm_scale, *_, sliding_window_size=-1, **__,
):  # fmt: skip
    for row in range(len(query_starts) - 1):
        new, own = slice(query_starts[row], query_starts[row + 1]), slots[starts[row] : starts[row + 1]]
        count = len(queries[new])
        distances = torch.arange(count)[:, None] + len(own) - torch.arange(len(own) + count)
        seen = distances >= 0
        if masks is not None:
            tree = masks[mask_starts[row] :][: seen.numel()].view(seen.shape)
            seen[:, len(own) :] = tree[:, len(own) :]
        if sliding_window_size > 0:
            seen &= distances <= sliding_window_size
        all_keys, all_values = (
            torch.cat([_rows(cache, own), fresh[new].float()]) if len(own) else fresh[new]
            for cache, fresh in [(keys, new_keys), (values, new_values)]
        )
        out[new] = _attend(queries[new], all_keys, all_values, seen, sm_scale)

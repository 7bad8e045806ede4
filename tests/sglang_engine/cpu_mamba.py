"""The four kernels of a Mamba2 layer in plain torch. SGLang has them only for a GPU."""

import itertools

import torch
from torch.nn.functional import conv1d, silu, softplus


def _convolve(inputs, state, weight, bias):
    """Of [dim, tokens]. `state` has the inputs before them, and is moved on."""
    padded = torch.cat([state.to(inputs.dtype), inputs], 1)
    state.copy_(padded[:, -state.shape[1] :])
    return silu(conv1d(padded, weight[:, None], bias, groups=len(weight)))


def convolve(inputs, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    parts = inputs.split(query_start_loc.diff().tolist(), 1)
    conv_states[cache_indices[~has_initial_state]] = 0
    slots = cache_indices.tolist()
    return torch.cat(
        [_convolve(part, conv_states[slot], weight, bias) for part, slot in zip(parts, slots, strict=True)], 1
    )


def convolve_one(inputs, states, weight, bias, _activation, *, conv_state_indices):
    rows = zip(inputs, conv_state_indices.tolist(), strict=True)
    return torch.stack([_convolve(row[:, None], states[slot], weight, bias)[:, 0] for row, slot in rows])


def _advance(state, x, dt, a, b, c, d):
    """One token, with one group of heads. The state is [heads, width, size], and `dt`, `a` and `d` are by head."""
    state = state * (dt * a).exp()[:, None, None] + (dt[:, None] * x)[:, :, None] * b[0]
    return state, state @ c[0] + d[:, None] * x


def scan(
    x, dt, a, b, c, *, chunk_size, D, dt_bias, cu_seqlens, initial_states, track_end_locs, out, **_
):  # fmt: skip
    """Returns the states before each chunk of the whole batch, at each request's end, and at `track_end_locs`."""
    dt, blank = softplus(dt[0] + dt_bias), x.new_zeros(*x.shape[2:], b.shape[-1])
    after = [blank]
    for row, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = blank if initial_states is None else initial_states[row]
        for token in range(start, end):
            state, out[0, token] = _advance(state, x[0, token], dt[token], a, b[0, token], c[0, token], D)
            after.append(state)
    after = torch.stack(after)
    tracked = None if track_end_locs is None else after[track_end_locs][None]
    return after[:-1:chunk_size][None], after[cu_seqlens[1:]], tracked


def scan_one(states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, **_):
    dt = softplus(dt + dt_bias)[..., 0]
    for row, slot in enumerate(state_batch_indices.tolist()):
        states[slot], out[row] = _advance(states[slot], x[row], dt[row], a[:, 0, 0], b[row], c[row], d[:, 0])

"""The kernels of recurrent layers in plain torch, for a CPU without SGLang's compiled operators."""

import itertools

import torch
from torch.nn.functional import conv1d, normalize, silu, softplus


def _convolve(inputs, state, weight, bias, activation):
    """Of [dim, tokens]. `state` has the inputs before them, and is moved on."""
    padded = torch.cat([state.to(inputs.dtype), inputs], 1)
    state.copy_(padded[:, -state.shape[1] :])
    outputs = conv1d(padded, weight[:, None], bias, groups=len(weight))
    return silu(outputs) if activation else outputs


def convolve(
    inputs, weight, bias, *, activation, conv_states, has_initial_state, cache_indices, query_start_loc, **_
):
    parts = inputs.split(query_start_loc.diff().tolist(), 1)
    conv_states[cache_indices[~has_initial_state]] = 0
    slots = cache_indices.tolist()
    return torch.cat(
        [
            _convolve(part, conv_states[slot], weight, bias, activation)
            for part, slot in zip(parts, slots, strict=True)
        ],
        1,
    )


def convolve_one(inputs, states, weight, bias, activation, *, conv_state_indices):
    rows = zip(inputs, conv_state_indices.tolist(), strict=True)
    return torch.stack(
        [_convolve(row[:, None], states[slot], weight, bias, activation)[:, 0] for row, slot in rows]
    )


def _before_draft(kept, first, parents, nth):
    """`kept` is [requests, drafts, ...], the state after each. With no `parents` the drafts are a chain."""
    if nth == 0:
        return first
    return kept[torch.arange(len(kept)), nth - 1 if parents is None else parents[:, nth]]


def convolve_drafts(
    inputs, states, *arguments, conv_state_indices, intermediate_conv_window, intermediate_state_indices,
    retrieve_next_token, retrieve_next_sibling, retrieve_parent_token, **_,
):  # fmt: skip
    """Of [requests, dim, drafts]. For a tree, it also fills in each draft's parent."""
    rows, outputs = torch.arange(len(inputs)), []
    for row, parent in itertools.product(rows, range(inputs.shape[2] * (retrieve_parent_token is not None))):
        child = retrieve_next_token[row, parent]
        while child >= 0:
            retrieve_parent_token[row, child], child = parent, retrieve_next_sibling[row, child]
    places = intermediate_state_indices[rows]
    for nth, drafts in enumerate(inputs.unbind(2)):
        own = _before_draft(
            intermediate_conv_window[places], states[conv_state_indices], retrieve_parent_token, nth
        )
        outputs.append(convolve_one(drafts, own, *arguments, conv_state_indices=rows))
        intermediate_conv_window[places, nth] = own
    return torch.stack(outputs, 1).transpose(1, 2)


def _advance(state, x, dt, a, b, c, d):
    """One token. The state is [heads, width, size], and `dt`, `a` and `d` are by head."""
    b, c = (each.repeat_interleave(len(x) // len(each), 0)[:, None] for each in (b, c))
    state = state * (dt * a).exp()[:, None, None] + (dt[:, None] * x)[:, :, None] * b
    return state, (state * c).sum(-1) + d[:, None] * x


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


def scan_drafts(
    states, x, dt, a, b, c, d, *, dt_bias, state_batch_indices, out, intermediate_states_buffer,
    intermediate_state_indices, retrieve_parent_token, **_,
):  # fmt: skip
    """It keeps the state after each draft, and leaves the pool as it is."""
    rows = torch.arange(len(x))
    places = intermediate_state_indices[rows]
    for nth in range(x.shape[1]):
        own = _before_draft(
            intermediate_states_buffer[places], states[state_batch_indices], retrieve_parent_token, nth
        )
        inputs = x[:, nth], dt[:, nth], a, b[:, nth], c[:, nth], d
        scan_one(own, *inputs, dt_bias=dt_bias, state_batch_indices=rows, out=out[:, nth])
        intermediate_states_buffer[places, nth] = own


def keep_accepted(pool, live, accepted, spare, tracked, src_indices_raw=None, **_):
    """Copies the states after these drafts to these slots. -1 is no draft."""
    rows = torch.arange(len(live)) if src_indices_raw is None else src_indices_raw
    kinds = [(pool.temporal, pool.intermediate_ssm), (pool.conv[0], pool.intermediate_conv_window[0])]
    for slots, drafts in [(live, accepted)] + [(spare, tracked)] * (spare is not None):
        for states, by_draft in kinds:
            states[:, slots[drafts >= 0]] = by_draft[:, rows[drafts >= 0], drafts[drafts >= 0]]


def gates(a_log, a, b, dt_bias):
    """Of a gated delta net: the logarithm of each token's decay, and how much of it is written."""
    return (-a_log.exp() * softplus(a + dt_bias))[None], b.sigmoid()[None]


def delta_rule(q, k, v, g, beta, initial_state, initial_state_indices, cu_seqlens, **_):
    """Also returns the states before each 64 tokens of each request. A state is [heads, values, keys]."""
    q, k = normalize(q[0], dim=-1) * q.shape[-1] ** -0.5, normalize(k[0], dim=-1)
    out, before_chunks = torch.empty_like(v), []
    for slot, span in zip(
        initial_state_indices.tolist(), itertools.pairwise(cu_seqlens.tolist()), strict=True
    ):
        state = initial_state[slot].clone()
        for count, token in enumerate(range(*span)):
            if count % 64 == 0:
                before_chunks.append(state)
            state = state * g[0, token].exp()[:, None, None]
            error = v[0, token, :, :, None] - state @ k[token, :, :, None]
            state = state + beta[0, token, :, None, None] * error * k[token, :, None]
            out[0, token] = (state @ q[token, :, :, None])[..., 0]
        initial_state[slot] = state
    return out, None, torch.stack(before_chunks)[None]


def delta_rule_one(
    A_log, dt_bias, q, k, v, a, b, initial_state_source, initial_state_indices, cu_seqlens, **_
):
    return delta_rule(
        q, k, v, *gates(A_log, a, b, dt_bias), initial_state_source, initial_state_indices, cu_seqlens
    )[0]

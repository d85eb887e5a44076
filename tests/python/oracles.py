"""Float64 recurrences written from the formulas, sharing nothing with the library.

Autograd differentiates them.
"""

import torch
import torch.nn.functional as F

LIMITS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 1e-3}


def wide(tensor):
    return None if tensor is None else tensor.detach().to("cpu", torch.float64)


def error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = wide(actual), wide(expected)
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_close(actual, expected, dtype=None):
    """`dtype` is that of the inputs, where it is narrower than the result's."""
    found, limit = error(actual, expected), LIMITS[dtype or actual.dtype]
    assert found <= limit, f"error {found:.3g} > {limit} for {actual.dtype} on {actual.device}"


def _widen(tensor):
    return tensor.to("cpu", torch.float64)


def spans(tokens, cu_seqlens):
    if cu_seqlens is None:
        return [(row, 0, tokens.shape[1]) for row in range(tokens.shape[0])]
    ends = cu_seqlens.tolist()
    return [(0, ends[n], ends[n + 1]) for n in range(len(ends) - 1)]


def rule(
    q,
    k,
    v,
    g=None,
    beta=None,
    *,
    erase=None,
    write=None,
    value_decay=None,
    scale=None,
    normalize_qk=False,
    qk_eps=1e-6,
    initial_state=None,
    cu_seqlens=None,
):
    q, k, v = _widen(q), _widen(k), _widen(v)
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + qk_eps).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)

    def gate(values, default):
        values = torch.full(v.shape[:3], default) if values is None else values
        return _widen(values if values.ndim == 4 else values[..., None])

    key_decay, value_decay = gate(g, 0.0).exp(), gate(value_decay, 0.0).exp()
    beta, erased, written = gate(beta, 1.0), gate(erase, 1.0) * k, gate(write, 1.0) * v
    sequences = spans(q, cu_seqlens)
    o, finals = torch.zeros_like(v), []
    states = torch.zeros(len(sequences), v.shape[2], q.shape[3], v.shape[3], dtype=torch.float64)
    if initial_state is not None:
        states = states + _widen(initial_state)
    for state, (row, begin, end) in zip(states, sequences, strict=True):
        for t in range(begin, end):
            state = state * key_decay[row, t, :, :, None] * value_decay[row, t, :, None, :]
            u = beta[row, t] * (written[row, t] - (erased[row, t, :, :, None] * state).sum(1))
            state = state + k[row, t, :, :, None] * u[:, None, :]
            o[row, t] = (q[row, t, :, :, None] * state).sum(1)
        finals.append(state)
    return o, torch.stack(finals) if finals else states


def conv(x, weight, bias=None, *, activation=None, initial_state=None, cu_seqlens=None, keep=None):
    """Returns y and each sequence's last `keep` inputs, by default W - 1."""
    x, weight = _widen(x), _widen(weight)
    width = weight.shape[1]
    keep = width - 1 if keep is None else keep
    y, states = torch.zeros_like(x), []
    for n, (row, begin, end) in enumerate(spans(x, cu_seqlens)):
        history = [] if initial_state is None else [_widen(initial_state[n])]
        zeros = x.new_zeros(x.shape[2], width + keep)
        columns = torch.cat([zeros, *history, x[row, begin:end].T], dim=1)
        for t in range(begin, end):
            stop = columns.shape[1] - (end - 1 - t)
            y[row, t] = (columns[:, stop - width : stop] * weight).sum(1)
        states.append(columns[:, columns.shape[1] - keep :])
    if bias is not None:
        y = y + _widen(bias)
    function = {None: torch.clone, "silu": F.silu, "swish": F.silu, "relu": F.relu}[activation]
    return function(y), torch.stack(states)


def gated_norm(
    x, z, weight=None, bias=None, *, eps=1e-6, activation="silu", weight_shift=0.0, residual=None
):
    """Returns y and x + residual."""
    total = _widen(x) if residual is None else _widen(x) + _widen(residual)
    y = total / (total.square().mean(-1, keepdim=True) + eps).sqrt()
    if weight is not None:
        y = y * (_widen(weight) + weight_shift)
    if bias is not None:
        y = y + _widen(bias)
    gate = torch.sigmoid if activation == "sigmoid" else F.silu
    return y * gate(_widen(z)), total


def rule_inputs(
    device, kind="gdn", dtype=torch.float32, *, batch=2, tokens=9, sizes=(2, 4, 16, 24)
):
    """`sizes` is Hk, Hv, K, V."""
    key_heads, heads, key_dim, value_dim = sizes
    per_key, per_value = (batch, tokens, heads, key_dim), (batch, tokens, heads, value_dim)
    inputs = {
        "q": F.normalize(torch.randn(batch, tokens, key_heads, key_dim), dim=-1).to(dtype),
        "k": F.normalize(torch.randn(batch, tokens, key_heads, key_dim), dim=-1).to(dtype),
        "v": torch.randn(per_value).to(dtype),
        "g": -0.3 * torch.rand(per_key[:3] if kind == "gdn" else per_key),
    }
    if kind == "gdn2":
        inputs.update(erase=torch.rand(per_key).to(dtype), write=torch.rand(per_value).to(dtype))
    else:
        inputs["beta"] = torch.rand(per_key[:3]).to(dtype)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def random(device, *shape, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype)


def integers(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def softplus_decay(raw, A_log, dt_bias):
    A_log = _widen(A_log) if raw.ndim == 3 else _widen(A_log)[:, None]
    return -A_log.exp() * F.softplus(_widen(raw) + _widen(dt_bias).view(raw.shape[2:]))


def bounded_decay(raw, A_log, dt_bias, bound):
    A_log = _widen(A_log) if raw.ndim == 3 else _widen(A_log)[:, None]
    return bound * torch.sigmoid(A_log.exp() * (_widen(raw) + _widen(dt_bias).view(raw.shape[2:])))

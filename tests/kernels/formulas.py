"""Textbook forms, and how a kernel is compared with one."""

import torch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 3e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


def compare(kernel, naive, shapes, dtype=torch.float32, device="cpu", upstream_scale=1.0):
    """Outputs, in training and in inference, and gradients. Errors count against the largest value of each."""
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    with torch.inference_mode():
        inferred = kernel(*inputs)
    actual, expected = kernel(*inputs), naive(*exact)
    assert actual.dtype == dtype
    upstream = torch.randn(expected.shape, generator=random).to(dtype)
    gradients = torch.autograd.grad(actual, inputs, upstream_scale * upstream.to(device))
    ours = [actual, inferred, *(gradient / upstream_scale for gradient in gradients)]
    theirs = [expected, expected, *torch.autograd.grad(expected, exact, upstream.double())]
    for got, wanted in zip(ours, theirs, strict=True):
        scale = max(1, wanted.abs().max().item()) if wanted.numel() else 1
        torch.testing.assert_close(got.cpu().double(), wanted, atol=TOLERANCE[dtype] * scale, rtol=0)


def rotary(x, base):
    """Each pair of features as a complex number."""
    half = x.shape[-1] // 2
    angles = torch.arange(len(x))[:, None, None] / base ** (torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], dim=-1)


def attention(qkv, lengths, causal=False, base=None):
    outputs = [qkv[:0, 0]]
    for sequence in qkv.split(lengths) if lengths else []:
        query, key, value = sequence.unbind(1)
        if base:
            query, key = rotary(query, base), rotary(key, base)
        scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
        if causal:
            scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value))
    return torch.cat(outputs)


def normalised(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def norm(x, eps, gain=None, bias=None):
    if bias is not None:
        return normalised(x - x.mean(-1, keepdim=True), eps) * gain + bias
    return x if gain is None else normalised(x, eps) * gain


def depth_attention(query, *sources, eps):
    shares = torch.stack([normalised(source, eps) @ query for source in sources]).softmax(0)
    return torch.einsum("st,stw->tw", shares, torch.stack(sources))


def mix(matrices, streams):
    return torch.einsum("mnt,tnw->tmw", matrices, streams)


def sinkhorn(matrices, rounds):
    for _ in range(rounds):
        matrices = matrices / matrices.sum(0)
        matrices = matrices / matrices.sum(1)[:, None]
    return matrices

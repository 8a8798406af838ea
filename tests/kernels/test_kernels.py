"""Each kernel against its textbook form in float64, forward and backward."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from skipnorm.kernels import tiles
from skipnorm.kernels.attention import packed_attention
from skipnorm.kernels.dropout import dropout
from skipnorm.kernels.mixing import mix_streams, normed_projection, sinkhorn
from skipnorm.kernels.rms_norm import rms_norm
from skipnorm.kernels.weighted_sum import weighted_sum
from skipnorm.packing import Layout

cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
mps = pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS"))
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 8e-2}
TOKENS = st.sampled_from([0, 1, 2, 37])


def compare(kernel, naive, shapes, dtype=torch.float64, device="cpu"):
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    actual, expected = kernel(*inputs), naive(*exact)
    upstream = torch.randn(expected.shape, generator=random).to(dtype)
    gradients = torch.autograd.grad(actual, inputs, upstream.to(device))
    expected_gradients = torch.autograd.grad(expected, exact, upstream.double())
    inferred = kernel(*(tensor.detach() for tensor in inputs))
    for ours, theirs in zip([actual, inferred, *gradients], [expected, expected, *expected_gradients], strict=True):
        torch.testing.assert_close(ours.cpu().double(), theirs, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])


def naive_attention(qkv, lengths):
    outputs = [qkv[:0, 0]]
    for sequence in qkv.split(lengths) if lengths else []:
        query, key, value = sequence.unbind(1)
        scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value))
    return torch.cat(outputs)


@pytest.mark.parametrize("device", ["cpu", cuda, mps])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@given(
    lengths=st.lists(st.integers(0, 40), max_size=6),
    heads=st.integers(1, 3),
    size=st.sampled_from([1, 5, 8]),
    keep_bytes=st.sampled_from([0, 3000, 2**30]),
    tile_bytes=st.sampled_from([2**9, 2**21]),
)
@example(lengths=[], heads=2, size=8, keep_bytes=0, tile_bytes=2**21)
@example(lengths=[0, 1, 0], heads=2, size=8, keep_bytes=0, tile_bytes=2**21)
@example(lengths=[7, 7, 0, 7, 3, 3], heads=2, size=8, keep_bytes=0, tile_bytes=2**21)  # runs of equal length
@example(lengths=[150, 3, 150], heads=2, size=8, keep_bytes=50_000, tile_bytes=2**9)  # several tiles per sequence
def test_attention(device, dtype, lengths, heads, size, keep_bytes, tile_bytes):
    layout = Layout.from_lengths(lengths).to(torch.device(device))
    with patch.object(tiles, "CPU_TILE_BYTES", tile_bytes):
        compare(
            lambda qkv: packed_attention(qkv, layout, keep_bytes),
            lambda qkv: naive_attention(qkv, lengths),
            [(sum(lengths), 3, heads, size)],
            dtype,
            device,
        )


def test_attention_keeps_no_more_probabilities_than_allowed():
    qkv = torch.randn(2000, 3, 2, 8, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        packed_attention(qkv, Layout.from_lengths([2000]), keep_bytes=5_000_000)
    assert qkv.nbytes < sum(saved) <= qkv.nbytes + 5_000_000


@given(tokens=TOKENS, streams=st.sampled_from([(), (3,)]), width=st.sampled_from([1, 7, 32]))
def test_rms_norm(tokens, streams, width):
    def naive(x, gain):
        return gain * x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt()

    compare(lambda x, gain: rms_norm(x, gain, 1e-3), naive, [(tokens, *streams, width), (width,)])


@given(tokens=TOKENS, width=st.sampled_from([1, 7]))
def test_normed_projection(tokens, width):
    def naive(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() @ weight.T

    compare(lambda x, weight: normed_projection(x, weight, 1e-3), naive, [(tokens, width), (3, width)])


@given(tokens=TOKENS, outputs=st.integers(1, 4), inputs=st.integers(1, 4))
def test_mix_streams(tokens, outputs, inputs):
    compare(mix_streams, torch.bmm, [(tokens, outputs, inputs), (tokens, inputs, 5)])


@given(tokens=TOKENS, size=st.integers(1, 4), rounds=st.integers(1, 3))
def test_sinkhorn(tokens, size, rounds):
    def naive(logits):
        matrices = logits.exp()
        for _ in range(rounds):
            matrices = matrices / matrices.sum(0)
            matrices = matrices / matrices.sum(1)[:, None]
        return matrices

    compare(lambda logits: sinkhorn(logits.exp(), rounds), naive, [(size, size, tokens)])


@given(tokens=TOKENS, sources=st.integers(1, 4), per_token=st.booleans())
def test_weighted_sum(tokens, sources, per_token):
    shapes = [(sources, tokens if per_token else 1), *[(tokens, 5)] * sources]
    compare(lambda w, *xs: weighted_sum(w, xs), lambda w, *xs: (w[:, :, None] * torch.stack(xs)).sum(0), shapes)


@given(tokens=TOKENS, rate=st.sampled_from([0.0, 0.25, 0.5]))
def test_dropout_is_a_scaled_mask(tokens, rate):
    def seeded(x):
        torch.manual_seed(1)
        return dropout(x, rate)

    compare(seeded, lambda x: x * (seeded(torch.ones(tokens, 7)) != 0) / (1 - rate), [(tokens, 7)])


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.37, 0.9])
def test_dropout_has_the_rate_asked_for_and_independent_masks(rate):
    count = 4_000_000
    first, second = (dropout(torch.ones(count), rate) == 0 for _ in range(2))
    for dropped, chance in [(first, rate), (first & second, rate**2), (first & first.roll(1), rate**2)]:
        assert dropped.double().mean().item() == pytest.approx(chance, abs=5 * (chance / count) ** 0.5 + 2**-17)

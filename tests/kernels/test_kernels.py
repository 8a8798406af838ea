"""Each kernel against its textbook form in float64, forward and backward."""

from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from skipnorm.kernels.attention import packed_attention
from skipnorm.kernels.cpu_attention import rotary_turns
from skipnorm.kernels.depth_attention import attend_over_depth
from skipnorm.kernels.dropout import dropout
from skipnorm.kernels.layers import NOTHING, Layer, rms_norm, run_layers
from skipnorm.kernels.mixing import mix_streams, normed_projection, sinkhorn
from skipnorm.packing import Layout
from tests.kernels import formulas
from tests.kernels.formulas import compare

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MPS = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
PATHS = [
    ("cpu", torch.float32),
    ("cpu", torch.float64),
    pytest.param("cuda", torch.float32, marks=CUDA),
    pytest.param("mps", torch.float32, marks=MPS),
]
HALF_PATHS = [
    ("cpu", torch.bfloat16),
    *(pytest.param("cuda", half, marks=CUDA) for half in (torch.bfloat16, torch.half)),
]
each_path = pytest.mark.parametrize(("device", "dtype"), PATHS)
TOKENS = st.sampled_from([0, 1, 2, 37, 300])
WIDTHS = st.sampled_from([1, 7, 32, 41])


def layers_case(lengths, heads, size, hidden, norm, causal=False, base=None, skip=True):
    """Attention, feed-forward and a last norm. `norm` counts the weights of the first two's norms: none, RMS, layer."""
    layout, width = Layout.from_lengths(lengths), heads * size
    attention = [(3 * width, width), (3 * width,), (width, width), (width,)]
    feed_forward = [(hidden, width), (hidden,), (width, hidden), (width,)]

    def split(weights):
        weights = [weight / weight.shape[-1] ** 0.5 if weight.ndim == 2 else weight.contiguous() for weight in weights]
        return tuple(weights[:4]), tuple(weights[4:8]), tuple(weights[8:])

    def kernel(x, *weights):
        first, second, last = split(weights)
        before = (*last[:norm], NOTHING, NOTHING)[:2]
        layers = [Layer(first, before, 0.1, heads, skip=skip), Layer(second, before, 0.1, skip=skip)]
        turns = rotary_turns(layout.longest, size, base)
        return run_layers(x, [*layers, Layer(norm=last, eps=0.1)], layout.offsets, causal, turns)

    def naive(x, *weights):
        first, second, last = split(weights)

        def attend(qkv):
            return formulas.attention(qkv.unflatten(1, (3, heads, size)), lengths, causal, base).flatten(1)

        for (w1, b1, w2, b2), middle in [(first, attend), (second, torch.relu)]:
            x = skip * x + middle(formulas.norm(x, 0.1, *last[:norm]) @ w1.T + b1) @ w2.T + b2
        return formulas.norm(x, 0.1, *last)

    return kernel, naive, [(sum(lengths), width), *attention, *feed_forward, (width,), (width,)]


def attention_case(lengths, heads, size, causal=False, base=None, device="cpu"):
    layout = Layout.from_lengths(lengths).to(torch.device(device))
    return (
        lambda qkv: packed_attention(qkv, layout, causal, base),
        lambda qkv: formulas.attention(qkv, lengths, causal, base),
        [(sum(lengths), 3, heads, size)],
    )


def depth_case(tokens, sources, width):
    return (
        lambda query, *sources: attend_over_depth(query, sources, 1e-3),
        partial(formulas.depth_attention, eps=1e-3),
        [(width,), *[(tokens, width)] * sources],
    )


def sinkhorn_case(tokens, size, rounds):
    return lambda x: sinkhorn(x.exp(), rounds), lambda x: formulas.sinkhorn(x.exp(), rounds), [(size, size, tokens)]


COMPILED = {
    "attention": attention_case([150, 0, 1, 37, 200], 2, 18, base=100.0),
    "depth": depth_case(400, 3, 20),
    "layers": layers_case([150, 0, 1, 37, 200], 2, 18, 50, norm=2, base=100.0),
    "mix": (mix_streams, formulas.mix, [(3, 4, 400), (400, 4, 20)]),
    "sinkhorn": sinkhorn_case(401, 3, 4),
}
each_compiled = pytest.mark.parametrize(("kernel", "naive", "shapes"), COMPILED.values(), ids=COMPILED)


@pytest.mark.parametrize(("device", "dtype"), PATHS + HALF_PATHS)
@given(
    lengths=st.lists(st.integers(0, 70), max_size=5),
    heads=st.integers(1, 3),
    size=st.sampled_from([1, 5, 8, 32, 37]),
    causal=st.booleans(),
    base=st.sampled_from([None, 100.0]),
)
@example(lengths=[], heads=2, size=8, causal=False, base=None)
@example(lengths=[0, 1, 0], heads=2, size=8, causal=True, base=100.0)
@example(lengths=[7, 7, 7], heads=2, size=8, causal=True, base=100.0)
@example(lengths=[7, 7, 7], heads=2, size=5, causal=False, base=None)
@example(lengths=[300, 3, 270], heads=1, size=136, causal=False, base=100.0)  # products of several rounds of terms
def test_attention(device, dtype, lengths, heads, size, causal, base):
    compare(*attention_case(lengths, heads, size, causal, base, device), dtype, device)


@each_path
@given(length=st.integers(2, 70), cut=st.floats(0, 1))
def test_no_bit_depends_on_a_later_token_or_another_text(device, dtype, length, cut):
    layout, seen = Layout.from_lengths([length, 9]).to(torch.device(device)), 1 + int(cut * (length - 2))
    qkv = torch.randn(length + 9, 3, 2, 8, device=device, dtype=dtype, requires_grad=True)
    changed = torch.cat([qkv[:seen], 50 * qkv[seen:length] + 1, qkv[length:] * torch.nan])
    first, second = (packed_attention(x, layout, causal=True, rotary_base=100.0)[:seen] for x in (qkv, changed))
    assert torch.equal(first, second)
    assert not torch.autograd.grad(first.sum(), qkv)[0][seen:].any()


def test_attention_survives_huge_scores():
    kernel, naive, [shape] = attention_case([40], 1, 8)
    qkv = (1e6 * torch.randn(shape)).requires_grad_()
    torch.testing.assert_close(kernel(qkv), naive(qkv.double()).float())
    assert not torch.autograd.grad(kernel(qkv).sum(), qkv)[0][:, :2].any()  # each query sees one key, and firmly


def test_attention_refuses_a_layout_of_other_tokens():
    with pytest.raises(ValueError, match="has 9 tokens"):
        packed_attention(torch.zeros(4, 3, 1, 8), Layout.from_lengths([9]))


@given(
    lengths=st.lists(st.integers(0, 110), min_size=1, max_size=4),
    heads=st.integers(1, 3),
    size=st.sampled_from([1, 5, 16, 37]),
    hidden=st.sampled_from([1, 32, 150]),
    norm=st.integers(0, 2),
    causal=st.booleans(),
    base=st.sampled_from([None, 100.0]),
    skip=st.booleans(),
)
def test_layers(lengths, heads, size, hidden, norm, causal, base, skip):
    compare(*layers_case(lengths, heads, size, hidden, norm, causal, base, skip))


@each_path
@given(tokens=TOKENS, streams=st.sampled_from([(), (3,)]), width=WIDTHS)
def test_rms_norm(device, dtype, tokens, streams, width):
    kernel, naive = partial(rms_norm, eps=1e-3), lambda x, gain: gain * formulas.normalised(x, 1e-3)
    compare(kernel, naive, [(tokens, *streams, width), (width,)], dtype, device)


@each_path
@given(tokens=TOKENS, width=WIDTHS)
def test_normed_projection(device, dtype, tokens, width):
    kernel, naive = partial(normed_projection, eps=1e-3), lambda x, weight: weight @ formulas.normalised(x, 1e-3).T
    compare(kernel, naive, [(tokens, width), (3, width)], dtype, device)


@each_path
@given(tokens=TOKENS, outputs=st.integers(1, 5), inputs=st.integers(1, 5), width=WIDTHS)
def test_mix_streams(device, dtype, tokens, outputs, inputs, width):
    compare(mix_streams, formulas.mix, [(outputs, inputs, tokens), (tokens, inputs, width)], dtype, device)


@each_path
@given(tokens=TOKENS, size=st.integers(1, 5), rounds=st.sampled_from([1, 2, 20]))
def test_sinkhorn(device, dtype, tokens, size, rounds):
    compare(*sinkhorn_case(tokens, size, rounds), dtype, device)


@each_path
@given(tokens=TOKENS, sources=st.integers(1, 5), width=WIDTHS)
def test_depth_attention(device, dtype, tokens, sources, width):
    compare(*depth_case(tokens, sources, width), dtype, device)


@each_compiled
def test_tiny_gradients_keep_their_precision(kernel, naive, shapes):
    compare(kernel, naive, shapes, upstream_scale=1e-30)


@each_compiled
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_divergence_shows_wherever_the_formula_shows_it(kernel, naive, shapes, poison):
    inputs = [torch.randn(shape) for shape in shapes]
    largest = max(inputs, key=torch.numel)
    largest.view(-1)[:: largest.numel() // 4 + 1] = poison
    finite = []
    for function, dtype in [(kernel, torch.float32), (naive, torch.float64)]:
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        output = function(*leaves)
        finite.append([x.isfinite() for x in (output, *torch.autograd.grad(output.square().sum(), leaves))])
    assert not finite[1][0].all()
    torch.testing.assert_close(*finite)


@each_compiled
def test_inputs_and_gradients_may_have_any_strides(kernel, naive, shapes):
    def strided(function):
        return lambda *inputs: function(*(x[..., 0] for x in inputs)).sum(-1)

    compare(strided(kernel), strided(naive), [(*shape, 2) for shape in shapes])


@each_compiled
def test_several_threads_are_right_and_repeat_every_bit(kernel, naive, shapes, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    compare(kernel, naive, shapes)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    first, *others = (torch.autograd.grad(kernel(*inputs).square().sum(), inputs) for _ in range(3))
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


@each_compiled
def test_inputs_can_still_be_freed_as_fsdp_frees_them(kernel, naive, shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    kernel(*inputs).sum().backward()
    assert all(x.untyped_storage().resizable() for x in inputs)


@given(tokens=TOKENS, rate=st.sampled_from([0.0, 0.25, 0.5]))
def test_dropout_is_a_scaled_mask(tokens, rate):
    def seeded(x):
        torch.manual_seed(1)
        return dropout(x, rate)

    compare(seeded, lambda x: x * (seeded(torch.ones(tokens, 7)) != 0) / (1 - rate), [(tokens, 7)], torch.float64)


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.37, 0.9])
def test_dropout_has_the_rate_asked_for_and_independent_masks(rate):
    count = 4_000_000
    first, second = (dropout(torch.ones(count), rate) == 0 for _ in range(2))
    for dropped, chance in [(first, rate), (first & second, rate**2), (first & first.roll(1), rate**2)]:
        assert dropped.double().mean().item() == pytest.approx(chance, abs=5 * (chance / count) ** 0.5 + 2**-17)

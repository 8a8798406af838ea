"""The encoder on the paths that GPUs take: under stand-in kernels, on the meta device, and on a GPU if there is one."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial
from itertools import cycle

import pytest
import torch

from skipnorm import Encoder, Layout
from skipnorm.kernels import attention, launch
from skipnorm.model.residuals import ManifoldHyperConnections
from tests.helpers import choices
from tests.kernels import formulas

RAGGED, EQUAL = [5, 0, 1, 11], [6, 6, 6]
each_residual = pytest.mark.parametrize("residual", choices("residual"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def encoder(residual, causal, depth=1):
    residual = partial(ManifoldHyperConnections, rounds=2) if residual == "mhc" else residual  # quicker to compile
    positions = "rotary" if causal else "learned"
    model = Encoder(depth, 16, 2, residual=residual, causal=causal, positions=positions, dropout=0, activation="gelu")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def compiled(model, **options):
    """One sublayer is enough to take every step, and compiling is slow."""
    torch.compiler.reset()
    model.blocks[0].attention.compile(dynamic=True, **options)
    return model


def results(model, lengths):
    """The output, and all gradients as one vector."""
    like = next(model.parameters())
    x, upstream = torch.randn(2, sum(lengths), 16, generator=torch.Generator().manual_seed(1)).to(like)
    output = model(x.requires_grad_(), Layout.from_lengths(lengths).to(like.device))
    gradients = torch.autograd.grad((output * upstream).sum(), [x, *model.parameters()])
    return output, torch.cat([gradient.flatten() for gradient in gradients])


def assert_near(actual, expected, tolerance):
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours.cpu() - exact).norm() < tolerance * exact.norm()


@pytest.fixture
def use_stand_ins(monkeypatch):
    """Sends CPU tensors down the CUDA path, through torch's real varlen_attn, to the formula. Gives a log of calls."""
    calls = []

    def formula(parts, offsets, longest, causal):
        lengths = offsets.diff().tolist()
        assert offsets.dtype == torch.int32 and longest == max(lengths) and all(x.stride(-1) == 1 for x in parts)
        return formulas.attention(torch.stack(parts, dim=1), lengths, causal)

    def forward(query, key, value, offsets, _, longest, __, dropout, causal, *args, **options):
        calls.append("forward")
        output = formula([query, key, value], offsets, longest, causal).contiguous()
        return output, torch.zeros(query.shape[1], len(query)), *torch.zeros(3, 2)

    def backward(
        d_output, query, key, value, output, logsums, offsets, _, longest, __, dropout, causal, *args, **options
    ):
        calls.append("backward")
        # Autograd is off inside an operator, but not on another thread.
        with ThreadPoolExecutor(1) as pool:
            parts = tuple(x.detach() for x in (query, key, value))
            pull = pool.submit(
                torch.autograd.functional.vjp, lambda *x: formula(x, offsets, longest, causal), parts, d_output
            )
            return tuple(gradient.contiguous() for gradient in pull.result()[1])

    def use():
        monkeypatch.setattr(launch, "_PLAIN", ())
        monkeypatch.setattr(attention, "_has_flash_kernel", lambda qkv: True)
        return calls

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield use


@each_residual
@pytest.mark.parametrize("causal", [False, True])
def test_the_flash_path(residual, causal, use_stand_ins):
    model = encoder(residual, causal, depth=2)
    expected = results(deepcopy(model).double(), RAGGED)
    calls = use_stand_ins()
    assert_near(results(model, RAGGED), expected, 1e-4)
    assert calls == ["forward"] * 2 + ["backward"] * 2


@pytest.mark.parametrize(("residual", "causal"), list(zip(choices("residual"), cycle([True, False, False]))))
def test_the_flash_path_compiles_whole(residual, causal, use_stand_ins):
    model = encoder(residual, causal)
    expected = results(deepcopy(model).double(), RAGGED)
    calls = use_stand_ins()
    assert_near(results(compiled(model, backend="aot_eager", fullgraph=True), RAGGED), expected, 1e-4)
    assert calls == ["forward", "backward"]


def test_equal_lengths_compile_whole_without_flash(monkeypatch):
    model = encoder("add", causal=True)
    expected = results(deepcopy(model).double(), EQUAL)
    monkeypatch.setattr(launch, "_PLAIN", ())
    assert_near(results(compiled(model, backend="aot_eager", fullgraph=True), EQUAL), expected, 1e-4)


def test_the_compiler_steps_around_the_cpu_kernel():
    model = encoder("add", causal=True)
    expected = results(deepcopy(model).double(), RAGGED)
    assert_near(results(compiled(model, backend="aot_eager"), RAGGED), expected, 1e-4)


@each_residual
def test_the_cpu_kernels_under_recomputation_and_autocast(residual):
    model = encoder(residual, causal=True, depth=2)
    expected, plain = results(deepcopy(model).double(), RAGGED), results(model, RAGGED)
    assert_near(plain, expected, 1e-4)
    model.recompute = True
    torch.testing.assert_close(results(model, RAGGED), plain)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(results(model, RAGGED), expected, 0.05)


@pytest.mark.parametrize("lengths", [RAGGED, EQUAL])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_never_reads_the_device(lengths, causal):
    qkv = torch.empty(sum(lengths), 3, 2, 5, device="meta", requires_grad=True)
    layout = Layout.from_lengths(lengths).to(qkv.device)
    attention.packed_attention(qkv, layout, causal, rotary_base=100.0).sum().backward()
    assert qkv.grad.shape == qkv.shape


@each_residual
def test_no_residual_reads_the_device(residual):
    output, _ = results(encoder(residual, causal=False).to("meta"), RAGGED)
    assert output.shape == (sum(RAGGED), 16)


@needs_gpu
@each_residual
@pytest.mark.parametrize("lengths", [RAGGED, EQUAL])
@pytest.mark.parametrize("causal", [False, True])
def test_cuda_agrees_with_float64(residual, lengths, causal):
    model = encoder(residual, causal, depth=2)
    expected = results(deepcopy(model).double(), lengths)
    assert_near(results(model.cuda(), lengths), expected, 1e-3)
    with torch.autocast("cuda", torch.bfloat16):
        assert_near(results(model, lengths), expected, 0.05)


@needs_gpu
@pytest.mark.parametrize(
    ("residual", "lengths", "bf16"), [("add", EQUAL, False), ("add", EQUAL, True), ("hyper", RAGGED, True)]
)
def test_cuda_compiles_whole(residual, lengths, bf16):
    model = encoder(residual, causal=True)
    expected = results(deepcopy(model).double(), lengths)
    with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
        assert_near(results(compiled(model.cuda(), fullgraph=True), lengths), expected, 0.05)


@needs_gpu
@pytest.mark.parametrize("bf16", [False, True])
def test_equal_lengths_replay_from_a_cuda_graph(bf16):
    model, layout = encoder("add", causal=True).cuda(), Layout.from_lengths(EQUAL).to(torch.device("cuda"))
    x, graph = torch.randn(sum(EQUAL), 16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=bf16, cache_enabled=False):
        model(x, layout)  # libraries set themselves up outside the capture
        with torch.cuda.graph(graph):
            output = model(x, layout)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(output, model(x, layout))

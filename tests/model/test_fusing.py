"""The fused kernel stands in for the modules only where nobody could tell, but for rounding and speed."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from skipnorm import Encoder, Layout
from skipnorm.model import fusing
from skipnorm.model.branches import FeedForward
from skipnorm.model.residuals.skips import Add

LAYOUT = Layout.from_lengths([19, 0, 1, 7])  # few, so that no ReLU is likely to lie within rounding of its kink
FOR_THREADS = Layout.from_lengths([150, 0, 1, 90, 200, 37, 64])
WHOLE = [{}, {"placement": "postnorm", "norm": "rms", "causal": True, "positions": "rotary"}, {"norm": "none"}]
IN_PART = [
    *({"placement": name} for name in ("sandwich", "deepnorm", "lnscaling", "subln")),
    *({"residual": name} for name in ("none", "parallel", "hyper")),
    *({"norm": "dyt"}, {"stochastic_depth": 0.5}, {"qk_norm": True}, {"activation": "swiglu"}),
]


def encoder(**options):
    torch.manual_seed(0)
    model = Encoder(2, 24, 2, **options)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def passes(model, layout=LAYOUT):
    """The output and the gradients in training, with dropout; and the output in evaluation."""
    torch.manual_seed(1)
    x, upstream = torch.randn(2, len(layout.positions), 24)
    output = model.train()(x.requires_grad_(), layout)
    gradients = torch.autograd.grad((output * upstream).sum(), [x, *model.parameters()], allow_unused=True)
    with torch.no_grad():
        return output, gradients, model.eval()(x, layout)


def kernel_calls(model):
    with patch.object(fusing, "run_layers", wraps=fusing.run_layers) as spy:
        model(torch.randn(len(LAYOUT.positions), 24), LAYOUT)
    return spy.call_count


@pytest.mark.parametrize("options", WHOLE + IN_PART, ids=str)
def test_fused_and_plain_modules_agree(options):
    fused, plain = encoder(**options), encoder(**options, fused=False)
    assert kernel_calls(plain) == 0
    assert kernel_calls(fused) == 1 or options in IN_PART, "if block.py or a branch was edited, see KNOWN_CODE"
    torch.testing.assert_close(passes(fused), passes(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", WHOLE, ids=str)
@pytest.mark.parametrize("threads", [1, 4])
def test_watching_the_skips_or_recomputing_changes_no_bit(options, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    watched = encoder(**options)
    watched.blocks[1].attention.skip.register_forward_hook(lambda *_: None)
    assert kernel_calls(watched) > 1
    expected = passes(encoder(**options), FOR_THREADS)
    for model in (watched, encoder(**options, recompute=True)):
        torch.testing.assert_close(passes(model, FOR_THREADS), expected, atol=0, rtol=0)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def transposed(layer):
    layer.weight = nn.Parameter(layer.weight.detach().T)


CHANGES = {
    "hook": lambda block: block.attention.branch.qkv.register_forward_hook(lambda _, __, output: 2 * output),
    "hook on a norm": lambda block: block.attention.norm_before.register_forward_pre_hook(lambda _, x: x[0].square()),
    "subclass": lambda block: setattr(block.feed_forward.branch.output, "__class__", Doubled),
    "own forward": lambda block: setattr(block.feed_forward.branch.output, "forward", lambda x: x[:, :24]),
    "own write": lambda block: setattr(block.attention.residual, "write", lambda stream, _: stream),
    "activation": lambda block: setattr(block.feed_forward.branch, "activation", torch.tanh),
    "no bias": lambda block: setattr(block.attention.branch.output, "bias", None),
    "strides": lambda block: transposed(block.attention.branch.output),
    "one causal block": lambda block: setattr(block.attention.branch, "causal", True),
    "gain": lambda block: setattr(block.attention.into_branch, "gain", 0.0),
    "norm": lambda block: setattr(block.attention, "norm_before", nn.LayerNorm(24, bias=False)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_module_runs_as_changed(change):
    fused, plain = encoder(), encoder(fused=False)
    before = passes(plain)[0]
    change(fused.blocks[1])
    change(plain.blocks[1])
    assert not torch.allclose(passes(plain)[0], before, atol=1e-3)
    torch.testing.assert_close(passes(fused), passes(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "method", "edited"),
    [
        (Add, "write", lambda self, stream, update: stream.holding(stream.current - update)),
        (FeedForward, "forward", lambda self, x, layout, handed: (self.output(self.expand(x).sin()), {})),
    ],
)
def test_edited_code_runs_as_edited_and_says_so(kind, method, edited, capsys):
    with patch.object(kind, method, edited):
        torch.testing.assert_close(passes(encoder()), passes(encoder(fused=False)), atol=0, rtol=0)
    assert "has been edited" in capsys.readouterr().err


def test_a_wrong_width_gets_torchs_error():
    with pytest.raises(RuntimeError, match="shape"):
        encoder()(torch.randn(len(LAYOUT.positions), 20), LAYOUT)

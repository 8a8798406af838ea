"""Hyper-connections: several parallel streams X, mixed by matrices that depend on the token."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from skipnorm.kernels.mixing import mix_streams, normed_projection, sinkhorn
from skipnorm.model.options import count
from skipnorm.model.residuals.interface import Residual, Site, Stream

EPS = 1e-6
DYNAMIC_START = 0.01


def _full_precision(x: Tensor) -> AbstractContextManager:
    """The skip passes through the mixing, so mixed precision must not round it."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


class _MultiStream(Residual):
    """X ← H_res·X + H_postᵀ·F(H_pre·X). X starts as copies of the embedding, and ends as their sum."""

    additive_skip = True
    bias_pre: Tensor
    bias_post: Tensor
    bias_res: Tensor

    def __init__(self, site: Site, streams: int) -> None:
        super().__init__(site)
        self.streams = count("residual.streams", streams)
        self.scales = nn.Parameter(torch.full((3,), DYNAMIC_START))  # s for H_pre, H_post and H_res
        self.own_stream = torch.eye(streams)[site.index % streams]

    @abstractmethod
    def mixers(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """H_pre and H_post, each n × tokens, and H_res, n × n × tokens."""

    def affine(self, dynamic: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """s·dynamic + B for all three at once, from (2 + n) × n × tokens."""
        scales = torch.cat([self.scales[:2], self.scales[2:].expand(self.streams)])
        biases = torch.cat([self.bias_pre[None], self.bias_post[None], self.bias_res])
        pre, post, res = torch.addcmul(biases[..., None], scales[:, None, None], dynamic.contiguous()).split(
            [1, 1, self.streams]
        )
        return pre.squeeze(0), post.squeeze(0), res

    def start(self, embedded: Tensor) -> Stream:
        return Stream(embedded[:, None].repeat(1, self.streams, 1))

    def read(self, stream: Stream) -> tuple[Tensor, Stream]:
        with _full_precision(stream.current):
            pre, post, res = self.mixers(stream.current)
            return mix_streams(pre[None], stream.current).squeeze(1), Stream(stream.current, (post, res))

    def write(self, stream: Stream, update: Tensor) -> Stream:
        post, res = stream.memory
        with _full_precision(update):
            written = mix_streams(post[:, None], update[:, None].to(post.dtype))
            return Stream(mix_streams(res, stream.current).add_(written))

    def finish(self, stream: Stream) -> Tensor:
        return stream.current.sum(1)


class HyperConnections(_MultiStream):
    """Each H = s·tanh(θ·RMSNorm(X)ᵀ) + B. It starts as n copies of the plain skip. Zhu et al. 2024."""

    def __init__(self, site: Site, streams: int = 4) -> None:
        super().__init__(site, streams)
        self.theta = nn.Parameter(torch.zeros(2 + streams, site.width))  # rows: H_pre, H_post, then H_res
        self.bias_pre = nn.Parameter(self.own_stream.clone())
        self.bias_post = nn.Parameter(torch.ones(streams))
        self.bias_res = nn.Parameter(torch.eye(streams))

    def mixers(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dynamic = torch.tanh(normed_projection(streams.flatten(0, 1), self.theta, EPS))
        return self.affine(dynamic.unflatten(1, streams.shape[:2]).mT)


class ManifoldHyperConnections(_MultiStream):
    """mHC: H_res is doubly stochastic, so no product of them can grow. Xie et al. 2025.

    logits = s·(RMSNorm(flattened X)·φ) + B,  H_pre = σ(logits),  H_post = 2σ(logits),  H_res = Sinkhorn(exp(logits))
    """

    def __init__(self, site: Site, streams: int = 4, rounds: int = 20) -> None:
        super().__init__(site, streams)
        self.rounds = rounds
        self.phi = nn.Parameter(torch.zeros(streams * (2 + streams), streams * site.width))
        # B is not published. These start near hyper-connections: one stream read, all written, little mixing.
        self.bias_pre = nn.Parameter(4 * self.own_stream - 2)
        self.bias_post = nn.Parameter(torch.zeros(streams))
        self.bias_res = nn.Parameter(4 * torch.eye(streams))

    def mixers(self, streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pre, post, res = self.affine(
            normed_projection(streams.flatten(1), self.phi, EPS).unflatten(0, (2 + self.streams, -1))
        )
        # softmax is exp scaled per column, which Sinkhorn undoes, and it cannot overflow.
        return torch.sigmoid(pre), 2 * torch.sigmoid(post), sinkhorn(res.softmax(0), self.rounds)

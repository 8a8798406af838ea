"""The same model from other libraries, in a bare PyTorch loop with no logging."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.jobs import Sample, clock, count_tokens, device_of
from skipnorm.data.batches import NO_TARGET, Example
from skipnorm.data.tokenizer import encode, truncate
from skipnorm.training.acceleration import keep_freed_memory


@dataclass(frozen=True)
class Peer:
    """Tuned means: batches sorted by length, fused AdamW, and dropout on the branches only."""

    library: str
    tuned: bool = True
    compiled: bool = False
    bf16: bool = False


class PeerNetwork(nn.Module):
    """torch's encoder has no rotary positions, so it gets learned ones, which cost less."""

    def __init__(self, sample: Sample, peer: Peer) -> None:
        super().__init__()
        model, task, vocabulary = sample.settings.model, sample.data.task, sample.corpus.tokenizer.get_vocab_size()
        self.causal, self.pooled = task.causal, task.labelled
        self.tokens = nn.Embedding(vocabulary, model.width)
        self.positions = nn.Embedding(sample.settings.data.max_length, model.width)
        self.head = nn.Linear(model.width, len(sample.corpus.labels) or vocabulary)
        if peer.library == "torch":
            hidden = round(model.ffn_ratio * model.width)
            layer = nn.TransformerEncoderLayer(
                model.width, model.heads, hidden, model.dropout, batch_first=True, norm_first=True
            )
            if peer.tuned:
                layer.self_attn.dropout, layer.dropout = 0.0, nn.Identity()
            self.encoder = nn.TransformerEncoder(
                layer, model.depth, nn.LayerNorm(model.width), enable_nested_tensor=False
            )
        else:
            import x_transformers

            self.encoder = (x_transformers.Decoder if self.causal else x_transformers.Encoder)(
                dim=model.width,
                depth=model.depth,
                heads=model.heads,
                attn_dim_head=model.width // model.heads,
                attn_flash=True,
                attn_sublayer_dropout=model.dropout,
                ff_mult=model.ffn_ratio,
                ff_custom_activation=nn.ReLU(),
                ff_sublayer_dropout=model.dropout,
                rotary_pos_emb=model.positions == "rotary",
                verbose=False,
            )

    def forward(self, tokens: Tensor, real: Tensor | None) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        if not isinstance(self.encoder, nn.TransformerEncoder):
            x = self.encoder(x, mask=real)
        elif self.causal:
            future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
            x = self.encoder(x, future, is_causal=True)
        else:
            x = self.encoder(x, src_key_padding_mask=None if real is None else ~real)
        if self.pooled:
            x = x.mean(1) if real is None else (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        return self.head(x).flatten(0, -2)


class Contestant:
    """Keeps its model from round to round, so that a compiled one compiles once."""

    def __init__(self, sample: Sample, peer: Peer) -> None:
        self.peer, self.device, self.fixed_shape = peer, device_of(sample.settings), sample.data.task.fixed_shape
        keep_freed_memory()
        self.model = PeerNetwork(sample, peer).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=peer.tuned)
        self.autocast = partial(torch.autocast, self.device.type, torch.bfloat16, enabled=peer.bf16)
        if peer.compiled and self.fixed_shape and self.device.type == "cuda":
            self.model.compile(mode="reduce-overhead", dynamic=False)  # with CUDA graphs
        elif peer.compiled:
            for layer in self.model.encoder.layers if peer.library == "torch" else [self.model.encoder]:
                layer.compile(dynamic=not self.fixed_shape)

    def padded(self, examples: list[Example], length: int = 0) -> tuple[Tensor, Tensor | None, Tensor]:
        """A batch with no padding gets no mask, which is faster. Nor does a causal one need it."""
        length = max(length, *(len(example.tokens) for example in examples))
        tokens = np.full((len(examples), length), -1)
        targets = np.full((len(examples), 1 if self.model.pooled else length), NO_TARGET)
        for row, example in enumerate(examples):
            tokens[row, : len(example.tokens)], targets[row, : len(example.targets)] = example
        send = partial(torch.as_tensor, device=self.device)
        return (
            send(tokens.clip(0)),
            None if self.model.causal or tokens.min() >= 0 else send(tokens >= 0),
            send(targets.ravel()),
        )

    def time(self, sample: Sample) -> dict[str, float]:
        """Tokens per second. Batches are made before the clock starts, except in `predict`, which starts from text."""
        speeds, length = {}, sample.settings.data.max_length * self.fixed_shape
        for stage, name, work in (("training", "train", self._train), ("evaluation", "test", self._evaluate)):
            batches = sample.batches(name)
            if not self.peer.tuned:  # one random batch: it is several times slower
                batches = [[batches[row % len(batches)][row % 2] for row in range(len(batches[0]))]]
            tokens = sum(len(example.tokens) for batch in batches for example in batch)
            speeds[stage] = tokens / self._best_seconds(
                partial(work, [self.padded(batch, length) for batch in batches]), stage
            )
        if not self.fixed_shape and self.peer.tuned:
            work = partial(self._predict, sample, sample.texts)
            speeds["predict"] = count_tokens(sample.corpus.test) / self._best_seconds(work, "predict")
        return speeds

    def _best_seconds(self, work, stage: str) -> float:
        """Outside training, by the better of torch's two inference paths."""
        self.model.train(stage == "training")
        both = stage != "training" and self.peer.library == "torch" and not self.peer.compiled
        seconds = []
        for fast_path in (False, True) if both else (False,):
            torch.backends.mha.set_fastpath_enabled(fast_path)
            start = clock(self.device)
            work()
            seconds.append(clock(self.device) - start)
        return min(seconds)

    def _train(self, batches: list) -> None:
        for tokens, real, targets in batches:
            with self.autocast():
                loss = F.cross_entropy(self.model(tokens, real), targets)
            loss.backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.inference_mode()
    def _evaluate(self, batches: list) -> None:
        with self.autocast():
            for tokens, real, targets in batches:
                F.cross_entropy(self.model(tokens, real), targets)

    @torch.inference_mode()
    def _predict(self, sample: Sample, texts: list[str]) -> None:
        encoded = (truncate(ids, sample.settings.data.max_length) for ids in encode(sample.corpus.tokenizer, texts))
        examples = [Example(ids, ids[:0]) for ids in sorted(encoded, key=len)]
        with self.autocast():
            for start in range(0, len(examples), size := sample.scored[1]):
                self.model(*self.padded(examples[start : start + size])[:2]).softmax(1).tolist()

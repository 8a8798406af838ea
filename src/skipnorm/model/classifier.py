"""A text classifier: embeddings, an encoder, the mean over each text's tokens, and a linear head."""

from collections.abc import Callable

from torch import Tensor, nn

from skipnorm.model.embedding import Embedding
from skipnorm.model.encoder import Encoder
from skipnorm.packing import Layout


class Classifier(nn.Module):
    """Maps packed token ids to logits, sequences × classes."""

    def __init__(self, embedding: Embedding, make_encoder: Callable[[], Encoder], classes: int) -> None:
        super().__init__()
        # Drawn before the encoder, whose schemes use different amounts of randomness.
        head = nn.Linear(embedding.width, classes)
        self.embedding = embedding
        self.encoder = make_encoder()
        self.head = head

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        encoded = self.encoder(self.embedding(tokens, layout), layout)
        return self.head(layout.mean(encoded))

"""A text classifier: embeddings, an encoder, the mean over each text's tokens, and a linear head."""

from collections.abc import Callable

from torch import Tensor, nn

from skipnorm.model.embedding import Embedding
from skipnorm.model.encoder import Encoder
from skipnorm.model.linear import LinearNGrams
from skipnorm.packing import Layout


class Classifier(nn.Module):
    """Maps packed token ids to logits, sequences × classes.

    In evaluation, `linear_share` of the logits comes from a linear model on n-grams.
    """

    def __init__(
        self, embedding: Embedding, make_encoder: Callable[[], Encoder], classes: int, linear_share: float = 0.0
    ) -> None:
        super().__init__()
        # Drawn before the encoder, whose schemes use different amounts of randomness.
        head = nn.Linear(embedding.width, classes)
        self.embedding = embedding
        self.encoder = make_encoder()
        self.head = head
        self.linear_share = linear_share
        self.linear = LinearNGrams(classes) if linear_share else None

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        encoded = self.encoder(self.embedding(tokens, layout), layout)
        logits = self.head(layout.mean(encoded))
        if self.linear is None or self.training:
            return logits
        return (1 - self.linear_share) * logits + self.linear_share * self.linear(tokens, layout)

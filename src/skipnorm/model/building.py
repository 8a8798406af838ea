"""Build the model that some settings describe, or say why it cannot be built."""

from functools import partial
from typing import Any

from skipnorm.components import Component, factory, target_of
from skipnorm.config import Settings, digest
from skipnorm.errors import UserError, first_line
from skipnorm.model.embedding import Embedding
from skipnorm.model.encoder import Encoder, NoAdditiveSkip, check_attention
from skipnorm.model.miniature import SHAPE, Trial, try_miniature

_OPTIONS = {
    *("depth", "width", "heads", "ffn_ratio", "activation", "final_norm", "qk_norm", "positions", "rotary_base"),
    *("dropout", "stochastic_depth", "value_residual", "init_gain", "output_gain", "frozen", "recompute", "fused"),
}  # the keys of `model` that the encoder takes as they are
_trials: dict[Any, Trial] = {}  # a sweep asks about every job, and most jobs share their schemes


def build_embedding(settings: Settings, vocabulary: int) -> Embedding:
    model = settings.model
    return Embedding(
        vocabulary,
        settings.data.max_length,
        model.width,
        model.embedding_scale,
        model.ngrams,
        model.ngram_buckets,
        learned_positions=model.positions == "learned",
    )


def build_encoder(settings: Settings, causal: bool = False, **changes: Any) -> Encoder:
    """`changes` are arguments of Encoder that replace what the settings say."""
    parts = {key.removeprefix("model."): factory(key, part) for key, part in _components(settings).items()}
    arguments: dict[str, Any] = settings.model.model_dump(include=_OPTIONS) | parts | changes
    try:
        return Encoder(causal=causal, **arguments)
    except NoAdditiveSkip as reason:
        depth_rate, choices = settings.model.stochastic_depth, settings.choices
        other = f"model.stochastic_depth={depth_rate}" if depth_rate else f"model={choices.model}"
        raise UserError(f"{other} cannot go with residual={choices.residual}: {reason}. Change one of them.") from None


def check_encoder(settings: Settings, causal: bool = False) -> None:
    """Try the choices on a miniature, so that they are refused before any data loads."""
    check_attention(settings.model.width, settings.model.heads, settings.model.positions)
    if _trial(settings, causal).leaks and causal:
        raise UserError(
            f"A causal task cannot use this model: with norm={settings.choices.norm}, "
            f"residual={settings.choices.residual} and these branches, a token changes the output of an earlier token "
            "or of another text. Change the part that mixes tokens."
        )


def code_fingerprint(settings: Settings, causal: bool = False) -> str:
    """A short hash of what the chosen schemes compute. It changes with their formulas and their starting values."""
    return _trial(settings, causal).fingerprint


def _components(settings: Settings) -> dict[str, Component]:
    inner = {f"model.{name}": getattr(settings.model, name) for name in ("placement", "attention", "feed_forward")}
    return inner | {"norm": settings.norm, "residual": settings.residual}


def _trial(settings: Settings, causal: bool) -> Trial:
    components = _components(settings)
    options = settings.model.model_dump(include=_OPTIONS - SHAPE.keys() - {"dropout"})
    # The classes themselves are in the key, because a notebook can define one again under the same name.
    key = digest(options, components, causal), *(target_of(*named) for named in components.items())
    if key not in _trials:
        try:
            _trials[key] = try_miniature(partial(build_encoder, settings, causal))
        except UserError:
            raise
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise UserError(
                f"Check the options of norm, residual and the branches. The model fails with them: {first_line(error)}"
            ) from error
    return _trials[key]

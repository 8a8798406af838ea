"""A job's config as checked, typed data. The values, and what they mean, are in conf/.

A default here is not the key's default: it is the value that runs had before the key existed. So a key that is added
with one leaves stored runs readable, in their folders, and in their rows of a report.
"""

import json
from enum import Enum
from hashlib import sha256
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from skipnorm.components import Component
from skipnorm.errors import UserError, unknown_key


class Role(Enum):
    """What a key is. It is stated on the key, or on its section."""

    EXPERIMENT = "decides what the job computes"
    SHAPE = "the same, and `init_from` inherits it"
    OBSERVATION = "decides what is recorded: fixed for a run, but runs that differ in it are one variant"
    CIRCUMSTANCE = "where and how the job runs: it may change when a run is resumed"


Count = Annotated[int, Field(ge=1, strict=True)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
CountOrShare = Count | Annotated[float, Field(gt=0, le=1)]
Precision = Literal["auto", "32", "32-true", "64", "64-true", "bf16", "bf16-mixed", "16", "16-mixed"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class Choices(Section):
    task: str = "classify"
    model: Annotated[str, Role.SHAPE]
    norm: Annotated[str, Role.SHAPE]
    residual: Annotated[str, Role.SHAPE]
    data: str
    optimizer: str = "adamw"
    scheduler: str = "linear"
    trainer: Annotated[str, Role.CIRCUMSTANCE]
    logger: Annotated[str, Role.OBSERVATION]


class ModelSettings(Section):
    placement: Component
    depth: Annotated[Count, Field(le=10_000)]
    width: Annotated[Count, Field(le=16_384)]
    heads: Count
    ffn_ratio: Annotated[Positive, Field(le=64)]
    activation: Literal["relu", "gelu", "gelu_tanh", "swiglu", "tanh", "sigmoid"]
    dropout: Annotated[Rate, Role.EXPERIMENT]
    stochastic_depth: Annotated[Rate, Role.EXPERIMENT]
    final_norm: bool
    qk_norm: bool
    init_gain: Positive
    embedding_scale: Positive
    linear_share: Annotated[float, Field(ge=0, le=1), Role.EXPERIMENT]
    ngrams: Annotated[Count, Field(le=8)]
    ngram_buckets: Annotated[Count, Field(le=2**26)]
    positions: Literal["learned", "rotary", "none"] = "learned"
    rotary_base: Annotated[float, Field(gt=1)] = 1000.0
    frozen: Annotated[bool, Role.EXPERIMENT] = False
    recompute: Annotated[bool, Role.CIRCUMSTANCE] = False
    fused: Annotated[bool, Role.CIRCUMSTANCE] = True
    value_residual: bool = False
    output_gain: NonNegative | Literal["gpt2"] = 1.0
    attention: Component = {"_target_": "skipnorm.model.branches.Attention"}
    feed_forward: Component = {"_target_": "skipnorm.model.branches.FeedForward"}

    @model_validator(mode="after")
    def heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} does not divide model.width={self.width}. Change one of them.")
        return self


class DataSettings(Section):
    source: Literal["imdb", "synthetic", "custom", "none"] | Component
    path: Annotated[str | None, Role.CIRCUMSTANCE]
    text_column: str
    label_column: str
    tokenizer: Annotated[str, Role.SHAPE]
    vocabulary: Annotated[Count, Field(ge=2), Role.SHAPE]
    max_length: Annotated[Count, Field(le=65_536)]
    batch_size: Count
    held_out: Annotated[float, Field(gt=0, lt=0.5)]
    train_size: Count | None
    val_size: Count | None
    test_size: Count | None
    cache_dir: Annotated[str, Role.CIRCUMSTANCE]
    encoding: str = "utf-8"
    header: bool = True
    subset: str | None = None
    unlabelled: str | None = None
    version: Literal[1, 2] = 1  # of the rules by which custom data is cut


class OptimSettings(Section):
    lr: Positive
    embedding_lr: Positive
    warmup_steps: Annotated[int, Field(ge=0)]
    weight_decay: NonNegative
    clip: NonNegative | None
    beta2: Rate = 0.999
    residual_lr_scale: Positive = 1.0


class TrainerSettings(Section):
    model_config = ConfigDict(extra="allow")  # further keys go to Lightning's Trainer, and are checked against it

    accelerator: Annotated[Literal["auto", "cpu", "gpu", "cuda", "mps"], Role.CIRCUMSTANCE]
    devices: Annotated[Count | list[int] | Literal["auto", -1], Role.CIRCUMSTANCE]
    num_nodes: Annotated[Count, Role.CIRCUMSTANCE]
    strategy: Annotated[Literal["auto", "ddp", "fsdp"], Role.CIRCUMSTANCE]
    precision: Annotated[Precision, BeforeValidator(str)]  # YAML reads 32 as a number
    max_epochs: Count | None
    max_steps: Annotated[Count | None, BeforeValidator(lambda steps: None if steps == -1 else steps)]
    accumulate_grad_batches: Count
    val_check_interval: CountOrShare
    log_every_n_steps: Annotated[Count, Role.OBSERVATION]
    patience: Count | None
    enable_progress_bar: Annotated[bool, Role.CIRCUMSTANCE]
    max_time: Annotated[str | dict[str, float] | None, Role.CIRCUMSTANCE] = None
    min_epochs: Count | None = None
    min_steps: Count | None = None
    check_val_every_n_epoch: Count | None = None
    gradient_clip_val: NonNegative | None = None
    limit_train_batches: CountOrShare | None = None
    limit_val_batches: CountOrShare | None = None
    limit_test_batches: CountOrShare | Literal[0] | None = None


class DiagnosticsSettings(Section):
    gradient_norms: bool
    profiles: bool
    profile_every: Count
    expect: Literal["generalise", "memorise", "nothing"] = "generalise"


class Settings(Section):
    choices: Choices
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    name: Annotated[str | None, Role.CIRCUMSTANCE]
    init_from: str | None = None
    compile: bool
    checkpoint_seconds: Annotated[NonNegative, Role.CIRCUMSTANCE]
    task: Component = {"_target_": "skipnorm.tasks.classify.Classify"}
    model: Annotated[ModelSettings, Role.SHAPE]
    norm: Annotated[Component, Role.SHAPE]
    residual: Annotated[Component, Role.SHAPE]
    data: DataSettings
    optim: OptimSettings
    optimizer: Component = {"_target_": "torch.optim.AdamW", "betas": [0.9, 0.999], "eps": 1e-8}
    scheduler: Component = {"_target_": "skipnorm.training.schedulers.linear"}
    trainer: TrainerSettings
    logger: Annotated[dict[str, Any], Role.OBSERVATION]  # named loggers, and options that they share
    diagnostics: Annotated[DiagnosticsSettings, Role.OBSERVATION]
    callbacks: dict[str, Component]

    @classmethod
    def parse(cls, config: Any) -> Self:
        """Check plain config data, and report its first fault in one line."""
        try:
            return cls.model_validate(config)
        except ValidationError as error:
            raise _explain(error) from None

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def changed(self, changes: dict[str, Any]) -> Self:
        """A copy with new values for some dotted keys."""
        config = self.plain()
        for key, value in changes.items():
            section, _, name = key.rpartition(".")
            (config[section] if section else config)[name] = value
        return self.parse(config)

    def identity(self) -> dict[str, Any]:
        """What tells one job from another: no circumstance, no null, and no later key that holds its old value."""
        config = flatten(self.model_dump(mode="json", exclude_defaults=True))
        return {key: value for key, value in config.items() if value is not None and role(key) != Role.CIRCUMSTANCE}

    def with_role(self, wanted: Role) -> dict[str, Any]:
        """The keys that have this role, in the form that `changed` takes."""
        keys: dict[str, Any] = {}
        for name, value in self.plain().items():
            is_section = isinstance(getattr(self, name), Section)
            keys |= {f"{name}.{key}": each for key, each in value.items()} if is_section else {name: value}
        return {key: value for key, value in keys.items() if role(key) == wanted}

    def loggers(self) -> dict[str, Component]:
        """Each entry of `logger` that has a `_target_`; and `logger` itself, if it has one."""
        named = {name: each for name, each in self.logger.items() if isinstance(each, dict) and "_target_" in each}
        rest = {name: value for name, value in self.logger.items() if name not in named}
        return named | ({"own": rest} if "_target_" in rest else {})

    def label(self) -> str:
        return f"{self.choices.model}-{self.choices.norm}-{self.choices.residual}-depth{self.model.depth}"


def role(key: str) -> Role:
    """The role of a dotted key: the last one stated on the way to it."""
    found = Role.EXPERIMENT
    section: Any = Settings
    for name in key.split("."):
        if (field := getattr(section, "model_fields", {}).get(name)) is None:
            break
        found, section = next((tag for tag in field.metadata if isinstance(tag, Role)), found), field.annotation
    return found


def overridden_key(override: str) -> str:
    """The key that a Hydra override sets. `norm=rms` sets `choices.norm`."""
    key = override.partition("=")[0].lstrip("+~")
    return f"choices.{key}" if key in Choices.model_fields else key


def digest(*parts: Any) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _explain(error: ValidationError) -> UserError:
    fault = error.errors()[0]
    if isinstance(cause := fault.get("ctx", {}).get("error"), UserError):
        return cause
    path = [str(part) for part in fault["loc"][:2]]  # anything deeper names a member of a union
    key = ".".join(path) or "The config"
    if fault["type"] == "extra_forbidden":
        section: Any = Settings.model_fields[path[0]].annotation if len(path) > 1 else Settings
        return unknown_key(key, section.model_fields)
    if fault["type"] == "missing":
        return UserError(f"{key} is missing. Give it a value.")
    return UserError(f"{key}={fault['input']!r} is not valid: {fault['msg'].replace('Input', 'it', 1)}.")

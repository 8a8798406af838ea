"""What each choice costs: the time of a forward and backward pass, against the task's defaults."""

import argparse
from statistics import median

import torch

from benchmarks import jobs
from skipnorm import TextModule, devices
from skipnorm.components import CONF
from skipnorm.errors import UserError
from skipnorm.launch import hardware

OPTIONS = [
    "residual=attention residual.groups=8",
    "model.value_residual=true",
    "model.output_gain=gpt2",
    "model.activation=swiglu",
    "model.activation=gelu_tanh",
    "model.qk_norm=true",
    "model.stochastic_depth=0.1",
    "model.recompute=true",
]
VARIANTS = [
    f"{group}={file.stem}"
    for group, default in (("model", "prenorm"), ("norm", "layer"), ("residual", "add"))
    for file in sorted((CONF / group).glob("*.yaml"))
    if file.stem != default
] + OPTIONS


class Step:
    """The optimiser and Lightning add the same to all variants, so a whole step's ratio is nearer to 1."""

    def __init__(self, sample: jobs.Sample, *overrides: str) -> None:
        settings = jobs.configure(*overrides)
        self.device, self.module = jobs.device_of(settings), TextModule(settings=settings)
        self.module.build(sample.data)
        self.module.to(self.device)
        self.batch = jobs.first_batch(sample).to(self.device)
        self.bf16 = devices.precision(settings, self.device.type) == "bf16-mixed"
        self.parameters = sum(parameter.numel() for parameter in self.module.parameters())

    def seconds(self) -> float:
        start = jobs.clock(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bf16):
            loss = self.module.task.loss(self.module(self.batch), self.batch.targets)
        loss.backward()
        self.module.zero_grad()
        return jobs.clock(self.device) - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--job", default="task=lm model.fused=false", metavar="OVERRIDES")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    job = arguments.job.split()
    sample = jobs.Sample(jobs.configure(*job), steps=10)
    plain, rows = Step(sample, *job), []
    for variant in arguments.variants:
        try:
            step = Step(sample, *job, *variant.split())
        except UserError as refusal:
            print(f"{variant}: {refusal}")
            continue
        pairs = [(plain.seconds(), step.seconds()) for _ in range(arguments.rounds)]
        ratio, seconds = median(its / base for base, its in pairs), median(its for _, its in pairs)
        rows.append(
            [f"`{variant}`", f"{step.parameters - plain.parameters:+,}", f"{ratio:.2f}", f"{1e3 * seconds:.1f}"]
        )
    print(f"{plain.parameters:,} parameters by default")
    jobs.print_markdown(["Choice", "Parameters", "Time", "ms"], rows)


if __name__ == "__main__":
    with hardware.denormals_flushed():
        main()

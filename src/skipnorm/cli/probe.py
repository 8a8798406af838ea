"""`probe`: signal and gradient by depth, with no training."""

import json
import shlex
import sys

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from skipnorm.cli import sweeps
from skipnorm.cli.app import run_hydra
from skipnorm.cli.configs import settings_from
from skipnorm.cli.folders import register_resolvers
from skipnorm.cli.summary import print_diagnosis, print_profile
from skipnorm.errors import UserError
from skipnorm.runs import RunFolder, write_json
from skipnorm.training.job import check


def main() -> None:
    register_resolvers()
    run_hydra("probe", _task)
    if probed := [job for job in sweeps.planned if not job.refusal]:
        variants = {job.label: json.loads(job.folder.probe.read_bytes())["blocks"] for job in probed}
        _draw(variants, RunFolder(probed[0].folder.path.parent))


def _task(config: DictConfig) -> None:
    hydra = HydraConfig.get()
    folder, in_sweep = RunFolder(hydra.runtime.output_dir), hydra.mode == RunMode.MULTIRUN
    try:
        settings = settings_from(config, hydra.runtime.choices)
        check(settings)
    except UserError as refusal:
        folder.remove_if_empty()
        if not in_sweep:
            raise
        print(f"Refused: {refusal}", file=sys.stderr)
        return
    from skipnorm.training.probing import probe

    report = probe(settings)
    write_json(folder.probe, report)
    print(f"\n{folder.path.name if in_sweep else settings.label()} at initialisation")
    print_profile(report["blocks"])
    print_diagnosis(report["diagnosis"])
    print(f"  numbers     {shlex.quote(f'{folder}/{folder.probe.name}')}")
    if not in_sweep:
        _draw({settings.label(): report["blocks"]}, folder)


def _draw(variants: dict[str, list], folder: RunFolder) -> None:
    from skipnorm.diagnostics import figures

    figures.save(figures.variants_figure(variants), folder.probe_figure)
    print(f"  figure      {shlex.quote(f'{folder}/{folder.probe_figure.name}')}")

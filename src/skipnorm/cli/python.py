"""The train command, for Python."""

import hydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf.errors import OmegaConfBaseException

from skipnorm.cli.app import explain_hydra, quoted
from skipnorm.cli.summary import print_result
from skipnorm.compose import own_hydra
from skipnorm.errors import Interrupted, UserError
from skipnorm.launch import signals
from skipnorm.launch.folders import register_resolvers
from skipnorm.launch.single import run_single
from skipnorm.runs import Result, RunFolder


def train(*overrides: str) -> Result:
    """One run, as the command would make it: `train("model=postnorm", "norm=rms").metrics["test/acc"]`.

    Bad input raises UserError, and a job that fails raises RuntimeError. Ctrl-C saves the run before it is passed on.
    """
    import torch

    one_run_only = UserError("skipnorm.train makes one run. Call it in a loop, or sweep with the command.")
    if {"-m", "--multirun"} & set(overrides):
        raise one_run_only
    gpus = range(torch.cuda.device_count())
    with own_hydra(), signals.borrowed(), torch.random.fork_rng(gpus):
        register_resolvers()
        try:
            config = hydra.compose("train", list(map(quoted, overrides)), return_hydra_config=True)
            if config.hydra.mode == RunMode.MULTIRUN:
                raise one_run_only
            result = run_single(config, config.hydra, RunFolder(config.hydra.run.dir))
        except (HydraException, OmegaConfBaseException) as error:
            raise UserError(explain_hydra(error)) from None
        except Interrupted:
            raise KeyboardInterrupt from None
        if result.error:
            raise RuntimeError(result.error)
        print_result(result)
        if signals.stop_requested.is_set():
            raise KeyboardInterrupt
    return result

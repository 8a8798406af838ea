"""Run under torchrun: one pair of processes trains every choice, which saves starting a pair for each."""

from itertools import cycle

import pytest
import torch.distributed as dist

from skipnorm.runs import RunFolder
from skipnorm.training import cluster
from skipnorm.training.fitting import Run
from tests.helpers import choices, configure

if __name__ == "__main__":
    with cluster.joined("cpu", devices=2):
        for residual, model, norm in zip(choices("residual"), cycle(choices("model")), cycle(choices("norm"))):
            settings = configure(
                "trainer=ddp",
                f"model={model}",
                f"norm={norm}",
                f"residual={residual}",
                "diagnostics.profiles=false",
                "data.test_size=40",
            )
            run = Run(settings, RunFolder(residual))
            result = run.complete()
            # The test scores come from the checkpoint. The model in memory must give the same.
            run.trainer.test(run.module, run.data, verbose=False)
            assert run.module.metrics["test/loss"] == pytest.approx(result.metrics["test/loss"], abs=1e-9)
            if dist.get_rank() == 0:
                run.folder.write_result(result)

"""Entry points of the commands that answer --help before importing what a job needs."""

import sys
from importlib import import_module

from skipnorm.cli.app import run_hydra
from skipnorm.training.memory import prefer_huge_pages


def train() -> None:
    _launch("train")


def probe() -> None:
    _launch("probe")


def _launch(command: str) -> None:
    if {"-h", "--help"} & set(sys.argv):
        run_hydra(command, print)  # Hydra prints the help, and never calls the task
    else:
        prefer_huge_pages()
        import_module(f"skipnorm.cli.{command}").main()

"""A sweep in rounds: tune each variant's learning rate on validation, then run fresh seeds at the best one."""

from collections.abc import Iterator
from itertools import islice

from omegaconf import DictConfig, ListConfig

from skipnorm.config import Role, Settings, digest, overridden_key, role
from skipnorm.errors import UserError, say
from skipnorm.launch import sweeps
from skipnorm.launch.checks import check
from skipnorm.launch.folders import register_resolvers, slug
from skipnorm.launch.sweeps import PlannedJob
from skipnorm.reporting.baseline import PLAIN_CHOICES
from skipnorm.reporting.tuning import best_rate

RATE, SEED = "optim.lr", "seed"
TUNING_SEED, FRESH_SEEDS = 0, (1, 2, 3)
FACTOR = 2  # between neighbouring rates
MOST_EXTRA_RATES = 2
SCHEME_OPTIONS = ("model.placement.", "norm.", "residual.", "optimizer.")


class Comparison:
    """Checks each variant as one job, and names the sweep's folder. `jobs` grows as the rounds are planned."""

    def __init__(self, sweep: DictConfig) -> None:
        typed = {override.key_or_group: override for override in sweeps.overrides_of(sweep)}
        seeds, rates = (sweeps.grid([typed.pop(key)]) if key in typed else [] for key in (SEED, RATE))
        grid = sweeps.grid([typed[key] for key in typed if key != "variants"])
        variants = _variants(grid, sweep.get("variants"))
        keys = dict.fromkeys(key for variant in variants for key in variant if key not in (RATE, SEED))
        varied = [key for key in keys if len({variant.get(key) for variant in variants}) > 1]
        self.planner = sweeps.Planner(sweep, [*varied, RATE, SEED], check)

        centre = rates[0] if len(rates) == 1 else {}
        planned = [self.planner.job(centre | each | {SEED: str(TUNING_SEED)}) for each in variants]
        self.variants = _distinct(planned)
        self.baselines = planned[: len(grid)] if sweep.get("variants") else []
        first = next(variant for variant in self.variants if variant.settings)
        self.seeds = sorted({self._settings(first, seed).seed for seed in seeds}) or FRESH_SEEDS
        self.rates = sorted({self._settings(first, rate).optim.lr for rate in rates})
        self.jobs: list[PlannedJob] = []

        # The same command finds its folder again, also with more seeds or on other devices. Any other gets its own.
        lines = {str(typed[key].input_line) for key in typed if role(overridden_key(key)) != Role.CIRCUMSTANCE}
        mark = digest(sweeps.job_digest(self._settings(first, {}), {}), sorted(lines), self.rates)[:6]
        values = (variant[key] for key in varied for variant in variants if key in variant)
        choices = sweep.hydra.runtime.choices
        name = "-".join([choices.task, *dict.fromkeys(() if sweep.get("variants") else values)])
        register_resolvers(unnamed_sweep=f"{slug(choices.experiment or 'compare')}/{slug(name)[:60]}_{mark}")

    def _settings(self, variant: PlannedJob, changes: dict[str, str]) -> Settings:
        job = self.planner.job(variant.overrides | changes) if changes else variant
        if job.settings is None:
            raise UserError(job.refusal)
        return job.settings

    def rounds(self, width: int) -> Iterator[list[PlannedJob]]:
        """Each holds the next jobs of the first `width` unfinished variants. Run it before asking for another."""
        courses = [self._course(variant) for variant in self.variants]
        usual = len(self.variants) * (max(3, len(self.rates)) + len(self.seeds))
        while stages := list(islice(filter(None, (next(course, None) for course in courses)), width)):
            jobs, planned = [job for stage in stages for job in stage], len(self.jobs)
            say("round", f"jobs {planned - len(jobs) + 1} to {planned} of about {max(planned, usual)}")
            yield jobs

    def _course(self, variant: PlannedJob) -> Iterator[list[PlannedJob]]:
        """One variant's jobs, stage by stage. It ends early if a job of the tuning does not finish."""
        if variant.settings is None:
            yield from self._stage([self.planner.job(variant.overrides)])  # which records the refusal
            return
        centre = variant.settings.optim.lr
        rates = self.rates if len(self.rates) > 1 else [centre / FACTOR, centre, centre * FACTOR]
        scores: dict[float, dict[int, float | None]] = {}
        for _ in range(1 + MOST_EXTRA_RATES):
            jobs = [self._job(variant, rate, TUNING_SEED) for rate in rates]
            yield from self._stage(jobs)
            for rate, job in zip(rates, jobs, strict=True):
                if not ((result := job.outcome()).finished and result.monitor):
                    return
                if variant in self.baselines:  # a report could not tell, if most entries share a change
                    job.folder.baseline_mark.touch()
                scores[rate], sign = {TUNING_SEED: result.metrics.get(result.monitor.name)}, result.monitor.sign
            best = best_rate(scores, sign)
            if not (rates := _beyond_the_edge(sorted(scores), best)):
                break
        if best:
            yield from self._stage([self._job(variant, best, seed) for seed in self.seeds if seed != TUNING_SEED])

    def _job(self, variant: PlannedJob, rate: float, seed: int) -> PlannedJob:
        return self.planner.job(variant.overrides | {RATE: f"{rate:.10g}", SEED: str(seed)})

    def _stage(self, jobs: list[PlannedJob]) -> Iterator[list[PlannedJob]]:
        self.jobs += jobs
        if unfinished := [job for job in jobs if not job.outcome().finished]:
            yield unfinished


def _variants(grid: list[dict[str, str]], listed: object) -> list[dict[str, str]]:
    """The typed grid, and each listed change from it. A scheme that is typed alone meets the plain one."""
    if not listed and len(grid) > 1:
        return grid
    if not listed:
        rest = {key: value for key, value in grid[0].items() if not key.lstrip("+").startswith(SCHEME_OPTIONS)}
        chosen = {key for key, value in rest.items() if not value.startswith("{")}  # model={depth:2} is no choice
        return [rest | {group: PLAIN_CHOICES[group] for group in chosen & PLAIN_CHOICES.keys()}, *grid]
    if not isinstance(listed, ListConfig):
        raise UserError("""variants must be a list. Write it as: 'variants=["norm=rms","model=postnorm norm=rms"]'""")
    changes = [change for entry in listed for change in sweeps.grid(sweeps.parse(str(entry).split()))]
    return [shared | change for change in [{}, *changes] for shared in grid]


def _distinct(variants: list[PlannedJob]) -> list[PlannedJob]:
    """A listed change may be what the baseline already is."""
    firsts: dict[str, PlannedJob] = {}
    for variant in variants:
        firsts.setdefault(digest(variant.settings.identity() if variant.settings else variant.overrides), variant)
    if len(distinct := sweeps.runnable(list(firsts.values()))) < 2:
        raise UserError("There is nothing to compare. Name variants, such as residual=add,gated or norm=layer,rms.")
    return distinct


def _beyond_the_edge(rates: list[float], best: float | None) -> list[float]:
    """The next rate to try, if the best is the highest or the lowest. If all diverged, a lower one may not."""
    if best in rates[1:-1]:
        return []
    edge, neighbour = (rates[-1], rates[-2]) if best == rates[-1] else rates[:2]
    return [float(f"{edge * edge / neighbour:.3g}")]

PYTHON ?= python
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := .venv/.installed
STUDIES := residuals depth warmup drift norms hops lm
# The figures of their reports that the manual shows.
FIGURES := residuals/curves residuals/depth depth/depth warmup/heatmap drift/depth hops/difficulty lm/rates

.PHONY: install demo test lint bench studies leaderboard

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python src/train.py -m experiment=demo

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.training $(ARGS)

leaderboard: $(INSTALLED)
	set -e; for task in lm hops; do \
	  $(BIN)/python src/train.py -m experiment=leaderboard task=$$task; \
	  report=$$(ls -dt outputs/leaderboard/$${task}_*/report | head -1); \
	  cp $$report/verdicts.md docs/leaderboard/$$task.md; \
	  cp $$report/summary.csv docs/leaderboard/$$task.csv; \
	  cp $$report/ranking.png docs/leaderboard/$$task-ranking.png; \
	  $(BIN)/python src/train.py -m experiment=rematch_$$task; \
	  cp $$(ls -dt outputs/rematch_$$task/*/report | head -1)/verdicts.md docs/leaderboard/rematch_$$task.md; \
	done

studies: $(INSTALLED)
	set -e; for study in $(STUDIES); do \
	  $(BIN)/python src/train.py -m experiment=$$study; \
	  cp outputs/$$study/report/summary.csv docs/studies/$$study.csv; \
	done
	set -e; for figure in $(FIGURES); do \
	  cp outputs/$${figure%/*}/report/$${figure#*/}.png docs/studies/$${figure%/*}-$${figure#*/}.png; \
	done
	cp outputs/residuals/residual-none_seed-0_*/profiles.png docs/studies/residuals-profiles.png

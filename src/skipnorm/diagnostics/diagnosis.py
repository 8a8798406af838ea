"""Say in plain words what went wrong, where, and what to try. docs/diagnostics.md explains the thresholds."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Finding = dict[str, Any]  # kind, evidence, advice, and the first block affected
Rows = list[dict[str, Any]]

VANISHING_RATIO = 1e-3  # the gradient reaching a block, against that reaching the last block
EXPLODING_NORM = 1e3
COLLAPSED_SIMILARITY = 0.98
DRIFT_RANGE = (1e-4, 1e2)  # the stream's RMS
STALLED_LOSS_RATIO = 0.98  # validation loss, against that of always guessing the class frequencies
CHANCE_MARGIN = 0.05
MODE_GAP = 0.05  # accuracy

ADVICE = {
    "diverged": "Lower optim.lr, lengthen optim.warmup_steps, or use model=prenorm with a norm.",
    "stalled": "Fix any other finding first. Then try a lower optim.lr, a longer warm-up or more steps.",
    "vanishing_gradients": "Give the gradient a path with residual=add, or use model=prenorm or fewer blocks.",
    "exploding_gradients": "Lower model.init_gain or optim.lr, or use model=prenorm with norm=layer.",
    "collapsed_tokens": "Keep tokens apart with residual=add; under post-norm, lower optim.lr or use model=deepnorm.",
    "drifting_activations": "Use a norm (norm=layer) and a skip (residual=add), or bring model.init_gain towards 1.",
    "mode_gap": "Raise data.batch_size, train for longer, or use norm=layer, which has one mode.",
}


def diagnose_profile(rows: Rows, dropout: float) -> list[Finding]:
    """What one depth profile shows. Signals travel from block 0 up, and gradients from the last block down."""
    findings = []
    top = rows[-1]["stream_grad"]
    if row := _first(reversed(rows), lambda row: row["underflow"] or row["stream_grad"] < VANISHING_RATIO * top):
        start = "underflows" if rows[0]["underflow"] else f"{rows[0]['stream_grad']:.2g}"
        evidence = (
            f"Going back from the output, the gradient is lost at block {row['block']}. "
            f"It is {top:.2g} at the last block and {start} at the first."
        )
        findings.append(_finding("vanishing_gradients", evidence, row))
    if row := _first(reversed(rows), lambda row: not row["grad_norm"] <= EXPLODING_NORM):
        evidence = (
            f"Going back from the output, the gradient norm reaches {row['grad_norm']:.2g} at block {row['block']}. "
            f"It is {rows[0]['grad_norm']:.2g} at the first block."
        )
        findings.append(_finding("exploding_gradients", evidence, row))
    # Dropout alone can push the cosine of identical tokens down to 1 − rate.
    collapsed = COLLAPSED_SIMILARITY * (1 - dropout)
    near_output = np.median([row["token_similarity"] for row in rows[-3:]])  # the last block alone is noisy
    if near_output >= collapsed and (row := _first(rows, lambda r: r["token_similarity"] >= collapsed)):
        evidence = (
            f"The tokens of a text have become alike by block {row['block']}: their mean cosine similarity is "
            f"{row['token_similarity']:.3f} there, and {near_output:.3f} near the output."
        )
        findings.append(_finding("collapsed_tokens", evidence, row))
    if row := _first(rows, lambda row: not DRIFT_RANGE[0] <= row["activation_rms"] <= DRIFT_RANGE[1]):
        evidence = (
            f"The stream's RMS is {rows[0]['activation_rms']:.2g} after the first block, {row['activation_rms']:.2g} "
            f"after block {row['block']} and {rows[-1]['activation_rms']:.2g} at the output."
        )
        findings.append(_finding("drifting_activations", evidence, row))
    return findings


def diagnose_divergence(step: int, profiles: dict[int, Rows], dropout: float) -> list[Finding]:
    """A run whose loss stopped being finite, with what its last finite profile showed."""
    latest_first = list(reversed(profiles.values()))
    broken = _first(latest_first[0] if profiles else [], lambda row: not math.isfinite(row["activation_rms"]))
    where = f" The stream overflowed at block {broken['block']}." if broken else ""
    finite = (rows for rows in latest_first if all(math.isfinite(row["grad_norm"]) for row in rows))
    rows = next(finite, latest_first[0] if profiles else None)
    symptoms = diagnose_profile(rows, dropout) if rows else []
    return [_finding("diverged", f"The loss was no longer finite by step {step}.{where}", broken), *symptoms]


def diagnose_run(
    metrics: dict[str, float], labels: np.ndarray, last_profile: Rows | None, dropout: float
) -> list[Finding]:
    """A completed run, from the metrics of its best checkpoint and the validation labels."""
    findings = []
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    chance_loss, chance = -np.sum(shares * np.log(shares)), shares.max()
    stalled = metrics["val/loss"] >= STALLED_LOSS_RATIO * chance_loss and metrics["val/acc"] <= chance + CHANCE_MARGIN
    if stalled:
        evidence = (
            f"Validation accuracy is {metrics['val/acc']:.1%} and the loss {metrics['val/loss']:.3f}. "
            f"Guessing gives {chance:.1%} and {chance_loss:.3f}."
        )
        findings.append(_finding("stalled", evidence))
    if last_profile:
        # A classifier that works may well write its verdict into every token, so likeness alone is no fault.
        findings += [
            found for found in diagnose_profile(last_profile, dropout) if stalled or found["kind"] != "collapsed_tokens"
        ]
    batch_mode = metrics.get("val/acc_batch_statistics", metrics["val/acc"])
    if abs(batch_mode - metrics["val/acc"]) > MODE_GAP:
        evidence = (
            f"Validation accuracy is {metrics['val/acc']:.1%} with batch norm's running statistics, as in use, "
            f"and {batch_mode:.1%} with each batch's own, as in training."
        )
        findings.append(_finding("mode_gap", evidence))
    return findings


def _first(rows: Iterable[dict[str, Any]], condition: Callable[[dict[str, Any]], bool]) -> dict[str, Any] | None:
    return next(filter(condition, rows), None)


def _finding(kind: str, evidence: str, row: dict[str, Any] | None = None) -> Finding:
    return {"kind": kind, "block": row["block"] if row else None, "evidence": evidence, "advice": ADVICE[kind]}

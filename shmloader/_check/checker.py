"""Runs some batches of a loader and reports what is wrong with them."""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from shmloader._base import fields, require_int, torch_private
from shmloader._fetch import numpy_collate
from shmloader._loader import resources, sampler_chain

from . import dry_run, findings, setup_findings
from .findings import Finding
from .probe import Probe
from .worker_effects import Effects

_MOST_FIELDS_SHOWN = 24
_MOST_BATCHES_COUNTED = 100_000


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...]
    batches: int
    """How many were loaded."""
    structure: str
    """The fields and shapes of the first and the last of them."""
    looked_for: tuple[str, ...] = field(default=(), compare=False)
    """The faults that this loader could have shown."""

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        lines = [f"Checked {self.batches} batches.", *self.structure.splitlines()]
        for finding in self.findings:
            lines += [f"Problem: {finding.cause}", f"   Cure: {finding.cure}"]
        if self.ok:
            lines += ["It found none of these:", *(f"  {fault}" for fault in self.looked_for)]
            lines.append(
                "It cannot tell whether samples are right, or what your loop does to them."
            )
        return "\n".join(lines)


def check(loader: DataLoader[Any], batches: int | None = 32) -> Report:
    """Loads `batches` batches (None: an epoch) and the last one, and prints and returns a report.

    It leaves the loader and the random streams as they were, but it does consume a dataset or
    sampler that can be read only once.
    """
    require_int("batches", batches, least=1, optional=True)
    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a DataLoader, not {type(loader).__name__}")
    loader = vars(loader).get("base_dataloader", loader)  # From accelerate's wrapper.
    run = _Run(loader, batches)
    found = list(findings.in_dataset(loader.dataset, loader.num_workers))
    found += setup_findings.between_epochs(loader)
    with dry_run.GeneratorsPutBack(loader), dry_run.dataset_put_back(loader):
        try:
            for finding in run.findings():
                found.append(finding)
        except Exception as error:
            cause = f"After {run.count} batches, loading raised {type(error).__name__}: {error}"
            found.append(Finding("error", cause, "Fix that error first, and check again."))
    found += setup_findings.in_workers(loader, [*run.effects.values()])
    first_of_each = {finding.kind: finding for finding in reversed(found)}
    unique, structure = tuple(reversed(first_of_each.values())), "\n".join(run.shapes)
    print(report := Report(unique, run.count, structure, tuple(_looked_for(loader))))
    return report


def _looked_for(loader: DataLoader[Any]) -> Iterator[str]:
    yield "errors, empty batches, or a field whose dtype or rank changes"
    yield "a buffer that samples share, or tensors that are not on the CPU"
    if loader.collate_fn in (default_collate, numpy_collate):
        yield "a batch that differs from its samples"
    if any(isinstance(sampler, DistributedSampler) for sampler in sampler_chain(loader)):
        yield "a sampler whose epoch is never set (this shows only after two epochs)"
    if not loader.num_workers:
        return
    yield "workers that repeat each other's samples or random numbers"
    yield "a cache, counter or large list in each worker, or a handle from before the fork"
    yield "far more computing threads than cores"
    if loader.persistent_workers:
        yield "a change to the dataset that persistent workers miss (this shows only once they run)"


class _Run:
    def __init__(self, loader: DataLoader[Any], limit: int | None) -> None:
        self._loader = loader
        self._limit = limit
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        by_default = loader.collate_fn in (default_collate, numpy_collate)
        self._review = findings.Review(by_default, loader.num_workers, self._is_iterable)
        self.count = 0
        self._bad_samples: list[Any] = []
        self.shapes: list[str] = []
        self.effects: dict[int, Effects] = {}  # By worker.

    def findings(self) -> Iterator[Finding]:
        with self._probed() as results:
            for result in itertools.islice(results, self._limit):
                yield from self._look_at(self.count, result)
            has_more = next(results, None) is not None
        yield from self._review.across_workers()
        if self.count == 0:
            yield findings.no_batches()
        try:
            promised = len(dry_run.copy_of(self._loader, share_samplers=True))
        except (TypeError, NotImplementedError):
            return
        count, is_exact = self.count + has_more, not has_more
        fresh = None if self._is_iterable else dry_run.copy_of(self._loader)
        if has_more and fresh is not None and promised < _MOST_BATCHES_COUNTED:
            # The last batch is the one most often blamed, so go there without loading the rest.
            tasks = itertools.islice(torch_private.index_sampler(fresh), promised + 1)
            ((count, last),) = deque(enumerate(tasks, 1), maxlen=1) or [(0, None)]
            if is_exact := 0 < count <= promised:
                with self._probed([last]) as results:
                    for result in results:
                        yield from self._look_at(count - 1, result, is_alone=True)
        if self._bad_samples:  # A batch may have been dropped.
            yield findings.bad_samples(self._bad_samples)
        is_wrong = count > promised or (is_exact and count < promised and not self._bad_samples)
        if is_wrong and not dry_run.has_own_iter(self._loader):
            yield findings.wrong_count(count, promised, is_exact)

    @contextlib.contextmanager
    def _probed(self, tasks: list[Any] | None = None) -> Iterator[Iterator[Any]]:
        trial, probe = dry_run.copy_of(self._loader, share_samplers=True), Probe(self._loader)
        vars(trial).update(collate_fn=probe.collate, worker_init_fn=probe.start_worker)
        if tasks:
            name = "sampler" if trial.batch_sampler is None else "batch_sampler"
            vars(trial).update({name: tasks, "num_workers": min(trial.num_workers, 1)})
        # Not a subclass's own __iter__, which would not expect the probe's wrapping.
        results = DataLoader.__iter__(trial)
        try:
            yield results
        finally:
            getattr(results, "_shutdown_workers", lambda: None)()
            self._bad_samples += resources.resources_of(trial).meter.bad_samples

    def _look_at(
        self, number: int, result: dict[str, Any], is_alone: bool = False
    ) -> Iterator[Finding]:
        """`is_alone` says that a worker was started for this batch."""
        self.shapes[1:] = [_describe(number, result["batch"])]
        self.count += 1
        evidence = pickle.loads(result["evidence"])
        if evidence.effects and not is_alone:
            self.effects[evidence.worker] = evidence.effects
        return self._review.batch(number, result["batch"], evidence)


def _describe(number: int, batch: Any) -> str:
    lines = []
    for path, leaf in fields.fields(batch, "batch"):
        text = type(leaf).__name__
        if isinstance(shape := getattr(leaf, "shape", None), tuple):
            text += f" {str(getattr(leaf, 'dtype', '')).removeprefix('torch.')} {list(shape)}"
        lines.append(f"  {path}: {text}")
    if len(lines) > _MOST_FIELDS_SHOWN:
        lines[_MOST_FIELDS_SHOWN:] = [f"  and {len(lines) - _MOST_FIELDS_SHOWN} more fields"]
    return "\n".join([f"Batch {number} is a {type(batch).__name__}:", *lines])

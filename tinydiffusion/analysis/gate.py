"""The checks that decide the exit status of `compare`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tinydiffusion.analysis.groups import Group

Fault = tuple[str, str]  # the check, and why it failed
Compared = dict[str, Any]  # an entry of `cells` in `compare --json`


@dataclass(frozen=True)
class Gate:
    """The checks beside `--fail-above`. Each is off at its default."""

    min_psnr: float | None = None
    max_perceptual: float | None = None
    fail_memory_above: float | None = None  # a fraction
    strict: bool = False

    @property
    def active(self) -> bool:
        return self != Gate()

    def failures(
        self,
        matched: Iterable[tuple[Compared, tuple[Group, Group]]],
        only_in_a: Sequence[Group],
        only_in_b: Sequence[Group],
        limit: float | None,
    ) -> list[dict[str, str]]:
        faults: list[tuple[str, Iterable[Fault]]] = []
        for cell, (a, b) in matched:
            faults.append((cell["cell"], self._of_pair(cell, a, b, limit)))
        faults += [(group.label, self._of_fidelity(group)) for group in only_in_b]
        if self.strict:
            faults += [(group.label, [("missing", "It is not in B.")]) for group in only_in_a]
            faults += [(group.label, [("missing", "It is not in A.")]) for group in only_in_b]
        return [
            {"cell": label, "check": check, "reason": reason}
            for label, found in faults
            for check, reason in found
        ]

    def _of_pair(self, cell: Compared, a: Group, b: Group, limit: float | None) -> Iterator[Fault]:
        if a.done and not b.done:
            if self.active or limit is not None:
                yield "status", f"It was ok, and is {cell['b_status']}."
            return
        if cell["regression"]:
            yield "time", f"Its total time rose by {cell['stages']['total']['change']:.1%}."
        elif self.strict:
            yield from _doubts(cell, b, limit)
        yield from self._of_fidelity(b)
        if self.fail_memory_above is not None and a.done:
            yield from _of_memory(cell["memory"], self.fail_memory_above)

    def _of_fidelity(self, group: Group) -> Iterator[Fault]:
        """A figure that is absent never passes."""
        if not group.done or (self.min_psnr is None and self.max_perceptual is None):
            return
        quality = group.quality
        if quality is None or quality.psnr_db is None:
            yield "fidelity", "It compared no image. Run it with verify=true and part=pipeline."
            return
        basis = f"({quality.coverage}, against {quality.against})"
        if self.min_psnr is not None and quality.psnr_db < self.min_psnr:
            yield "psnr", f"{quality.psnr_db:.2f} dB is below {self.min_psnr:g} dB {basis}."
        if self.max_perceptual is None:
            return
        if quality.perceptual is None:
            yield "perceptual", "It has no perceptual figure. Run it again, or use --min-psnr."
        elif quality.perceptual > self.max_perceptual:
            above = f"{quality.perceptual:.3f} is above {self.max_perceptual:g}"
            yield "perceptual", f"Its perceptual distance of {above} {basis}."


def _of_memory(peaks: dict[str, dict[str, float]], limit: float) -> Iterator[Fault]:
    if not peaks:
        yield "memory", "Its memory was not measured in both sweeps."
    for name, peak in peaks.items():
        if peak["b_mb"] > peak["a_mb"] * (1 + limit):
            sizes = f"from {peak['a_mb']:,.0f} to {peak['b_mb']:,.0f} MB"
            yield "memory", f"Its peak {name.upper()} memory rose by {peak['change']:.1%}, {sizes}."


def _doubts(cell: Compared, b: Group, limit: float | None) -> Iterator[Fault]:
    """What `--strict` refuses. A cell that is unsupported in both sweeps is in no doubt."""
    total = cell["stages"].get("total")
    if any(member.result.status == "failed" for member in b.members):
        yield "missing", "It failed in B, in at least one round."
    elif total is None:
        if b.done:
            yield "missing", f"It has no time in A, where it is {cell['a_status']}."
    elif total["one_round"]:
        yield "unresolved", "One round gives no verdict. Run both sweeps with rounds=auto."
    elif total["finding"] == "unresolved":
        yield "unresolved", "Its time is neither known to differ nor known to be a tie."
    elif total["finding"] == "slower" and limit is not None and total["high"] > limit:
        yield "unresolved", f"It is slower, perhaps by as much as {total['high']:.1%}."

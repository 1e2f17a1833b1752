"""`tinydiffusion compare A B`: what changed from one sweep to another."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from tinydiffusion.analysis.comparison import compare
from tinydiffusion.analysis.groups import gather
from tinydiffusion.analysis.table import number
from tinydiffusion.cli.parser import Parser
from tinydiffusion.errors import UsageError
from tinydiffusion.sweep.finding import find_results

_ABOUT = """\
Match the cells of two sweeps, and give each stage's change from A to B with its 95% interval.
A sweep is a folder, an MLflow run id, latest or previous.

  tinydiffusion compare previous latest --fail-above 5%"""


def main(words: Sequence[str]) -> int:
    parser = Parser("compare", _ABOUT)
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    parser.add_argument(
        "--fail-above", metavar="5%", help="exit 1 on such a regression of total_ms"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_store()
    args = parser.parse_args(words)
    limit = None if args.fail_above is None else _fraction(args.fail_above)
    before, after = (gather(find_results(name, args.uri)) for name in (args.a, args.b))
    outcome = compare(before, after, limit)
    if not outcome["cells"]:
        raise UsageError(
            f"No cell of {args.a} matches one of {args.b}. Run both over the same grid, or see "
            "them side by side with tinydiffusion report."
        )
    print(json.dumps(outcome, indent=1) if args.json else "\n".join(_lines(outcome)))
    return int(bool(outcome["regressions"]))


def _fraction(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not text.endswith("%") or not 0 <= percent < math.inf:
        raise UsageError(
            f"--fail-above {text} is not a percentage. Write it as in --fail-above 5%."
        )
    return percent / 100


def _lines(outcome: dict[str, Any]) -> list[str]:
    lines = []
    for cell in outcome["cells"]:
        status = "" if cell["stages"] else f": {cell['a_status']} -> {cell['b_status']}"
        lines += [f"{cell['cell']}{status}", *map(_stage_line, cell["stages"].items()), ""]
    for side in "ab":
        if labels := outcome[f"only_in_{side}"]:
            lines.append(f"Only in {side.upper()}: {', '.join(labels)}")
    for kind, entries in outcome["differences"].items():
        changes = [f"{e['key']} {str(e['a'])[:60]} -> {str(e['b'])[:60]}" for e in entries]
        lines.append(f"{kind.capitalize()}: {'; '.join(changes) or 'the same'}")
    lines += outcome["notes"]
    if outcome["fail_above"] is not None:
        above = f"above {outcome['fail_above'] * 100:g}%"
        found = ", ".join(outcome["regressions"])
        lines.append(
            f"Regression {above}: {found}" if found else f"No supported regression {above}."
        )
    return lines


def _stage_line(item: tuple[str, dict[str, Any]]) -> str:
    name, stage = item
    span = "" if stage["low"] is None else f"({stage['low']:+.1%} to {stage['high']:+.1%})"
    times = f"{number(stage['a_ms']):>9} -> {number(stage['b_ms']):>9} ms"
    return f"  {name:<10}{times} {stage['change']:>+8.1%} {span:<22} {stage['verdict']}"

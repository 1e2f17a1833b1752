"""`tinydiffusion [overrides] [-m]`, or a subcommand."""

from __future__ import annotations

import atexit
import difflib
import gc
import importlib
import io
import keyword
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict

from tinydiffusion.cli.parser import Parser
from tinydiffusion.errors import UsageError
from tinydiffusion.files import CONF, scrub
from tinydiffusion.keys import Effect
from tinydiffusion.version import __version__

SUBCOMMANDS = {
    "doctor": "list the engines and providers that work on this machine",
    "export": "write a model's ONNX files or engines to a folder",
    "ui": "open MLflow on the latest sweep",
    "report": "write one page of tables, plots and pictures for any sweeps",
    "compare": "say what changed between two sweeps, and how sure that is",
    "import": "bring in results from other machines and tools",
    "tune": "search for the fastest settings, and write them to a config file",
    "resume": "run what an interrupted sweep still lacks",
}
_HELP = """\
examples:
  tinydiffusion -m engine=torch,ort height=64,128
  tinydiffusion model=sd21 weights=random height=512 steps=2 -m engine=diffusers,ort
  tinydiffusion model=sd15 prompt="a lighthouse, oil painting" provider=cuda
  tinydiffusion best.yaml

subcommands:
{subcommands}

groups (the default first):
{groups}

{keys}

also: scheduler.accelerated, tracking.uri, tracking.enabled, tracking.experiment,
hydra/launcher=slurm

Results go under outputs/ in the current folder. The exit status is 0 if a cell is ok and none
failed, 2 for a wrong command, and otherwise 1."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(200_000)  # importing MLflow would otherwise spend seconds in collections
    atexit.register(gc.freeze)  # and the exit another
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if words[:1] in (["-m"], ["--multirun"]) and words[1:] and words[1] in SUBCOMMANDS:
        words[:2] = words[1], words[0]
    try:
        if words and words[0] in SUBCOMMANDS:
            return _subcommand(words[0], words[1:])
        if words and (near := difflib.get_close_matches(words[0], SUBCOMMANDS, n=1, cutoff=0.75)):
            raise UsageError(f"Unknown subcommand '{words[0]}'. Did you mean {near[0]}?")
        return _sweep(words)
    except (UsageError, OSError) as error:
        print(f"error: {scrub(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print(
            "Interrupted. Finished cells are kept; `tinydiffusion resume` runs the rest.",
            file=sys.stderr,
        )
        return 1


def _subcommand(name: str, words: list[str]) -> int:
    if name not in ("resume", "import", "tune") and not {"-h", "--help"} & set(words):
        from tinydiffusion.sweep import runner  # those three do this themselves, with their store

        runner.close_abandoned(None, runner.plain_console(stderr=True))
    module = importlib.import_module(f"tinydiffusion.cli.{name}{'_' * keyword.iskeyword(name)}")
    return int(module.main(words))


def _sweep(words: list[str]) -> int:
    import yaml

    from tinydiffusion.config.plan import planned

    parser = Parser(description="What is the fastest way to run this Stable Diffusion model here?")
    parser.add_overrides()
    parser.add_argument("-c", "--cfg", choices=["job"], help="print the config instead of running")
    parser.add_argument("--version", action="version", version=__version__)
    parser.epilog = _epilog()
    args = parser.parse_intermixed_args(words)
    with planned(args.overrides, args.multirun, args.config_dir) as plan:
        if args.cfg:
            configs = [asdict(settings) for settings in plan.settings]
            print(scrub(yaml.safe_dump_all(configs, sort_keys=False, allow_unicode=True)), end="")
            return 0
        from tinydiffusion.sweep.start import start_sweep

        return 0 if start_sweep(plan, words).good else 1


def _epilog() -> str:
    from tinydiffusion.config.plan import GROUPS

    defaults = ("tiny", "torch", "auto", "native", "default")
    lines = []
    for group in GROUPS:
        names = [file.stem for file in (CONF / group).glob("*.yaml")]
        names.sort(
            key=lambda name: (name not in defaults, name.zfill(5) if name.isdigit() else name)
        )
        lines.append(f"  {group:<11} {', '.join(names)}")
    subcommands = (f"  {name:<11} {purpose}" for name, purpose in SUBCOMMANDS.items())
    return _HELP.format(subcommands="\n".join(subcommands), groups="\n".join(lines), keys=_keys())


def _keys() -> str:
    from tinydiffusion.config.settings import TYPED_KEYS

    sections = []
    for effect in Effect:
        lines = [f"{effect.value} keys:"]
        for name, key in TYPED_KEYS.items():
            if key.effect is effect:
                choices = f" ({', '.join(key.choices)})" if key.choices else ""
                lines.append(f"  {name:<17} {key.about}{choices}")
        sections.append("\n".join(lines))
    return "\n\n".join(sections)

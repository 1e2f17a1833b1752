# traced.py
from typing import ClassVar

from tinydiffusion.engines.base import StageEngine


class Traced(StageEngine):
    providers: ClassVar = {"cpu": "cpu"}  # each provider, and the torch device of its tensors
    precisions = ("fp32",)
    options: ClassVar = {"freeze": bool}  # the YAML file's own keys

    @classmethod
    def probe(cls, cell):
        """Raise tinydiffusion.errors.Unsupported, with the fix, if the cell cannot run here."""

    def load(self, stages):
        import torch

        calls = {}
        for name, stage in stages.items():
            traced = torch.jit.trace(stage.load(), [port.zeros() for port in stage.inputs])
            calls[name] = torch.jit.freeze(traced) if self.cell.options["freeze"] else traced
        return calls

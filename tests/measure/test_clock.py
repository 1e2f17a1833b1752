from types import SimpleNamespace

import pytest

from tinydiffusion.measure.clock import Clock
from tinydiffusion.pipeline.loop import join_stages


class Device:
    """Its work is queued, and time passes only when someone waits for it."""

    def __init__(self):
        self.time_s = self.queued_s = 0.0
        self.waits = 0

    def wait(self):
        self.time_s, self.queued_s, self.waits = self.time_s + self.queued_s, 0.0, self.waits + 1

    def event(self):
        event = SimpleNamespace(elapsed_time=lambda end: (end.at - event.at) * 1000)
        event.record = lambda: setattr(event, "at", self.time_s + self.queued_s)
        return event

    def stage(self, port, seconds):
        def call(*inputs):
            self.queued_s += seconds
            return port.zeros()

        return call


@pytest.mark.parametrize("events", [False, True])
def test_work_that_finishes_later_lands_in_its_own_stage(bench, events):
    model, device = bench.model("steps=4"), Device()
    costs = {"clip": 0.007, "unet": 0.010, "vae": 0.050}
    stages = {name: device.stage(s.output, costs[name]) for name, s in model.stages.items()}
    clock = Clock(device.wait, device.event if events else None, lambda: device.time_s)
    join_stages(model, stages, "cpu").generate("", clock)

    expected = {"prep": 0, "clip": 7, "unet": 40, "vae": 50, "serving": 0}
    assert clock.stages_ms == pytest.approx(expected)
    assert clock.total_ms == pytest.approx(97)
    assert clock.spans_ms("network") == pytest.approx([10] * 4)
    assert (device.waits == 6) == events  # events leave the loop free of waits

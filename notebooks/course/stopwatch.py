"""Times versions of a kernel on the GPU. With none, it gives the times that were recorded on an H100."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .hardware import GPU, HARDWARE, milliseconds
from .pictures import bars


class Stopwatch:
    def __init__(self) -> None:
        self.recorded = json.loads(Path(__file__).with_name("h100_times.json").read_text("utf-8"))
        self.where = f"the {HARDWARE}" if GPU else "an H100, as recorded"
        self.times: dict[str, float] = {}

    def time(self, name: str, function: Callable[[], Any]) -> None:
        if GPU or name in self.recorded:
            self.times[name] = milliseconds(function, calls=10) if GPU else self.recorded[name]
            print(f"{self.times[name]:.3g} ms on {self.where}")

    def draw(self, floor: float) -> None:
        bars(self.times | {"An H100's floor": floor}, "milliseconds", f"On {self.where}")

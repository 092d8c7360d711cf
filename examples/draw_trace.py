"""Records a trace of a loader with one slow sample, and draws it. Usage: draw_trace.py PICTURE

Perfetto shows the same spans interactively.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from matplotlib import pyplot

from shmloader import DataLoader

COLOURS = {
    "step": "#b8b8b8",
    "wait": "#d1495b",
    "load": "#00798c",
    "collate": "#edae49",
    "hand-off": "#30324a",
}


class Images(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 8 * 16

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(0.15 if index == 60 else 0.002)
        return torch.zeros(3, 512, 512)


def main(picture: str) -> None:
    with DataLoader(Images(), 8, num_workers=2, persistent_workers=True) as loader:
        for _ in range(2):
            for _ in loader:
                time.sleep(0.02)
        with tempfile.TemporaryDirectory() as folder:
            loader.stats().save_trace(path := Path(folder, "trace.json"))
            events = json.loads(path.read_text())["traceEvents"]
    rows = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [e for e in events if e["ph"] == "X" and e["args"]["epoch"] == 1]
    origin = min(span["ts"] for span in spans)
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 2.2), layout="constrained")
    for name, colour in COLOURS.items():
        own = [span for span in spans if span["name"] == name]
        starts = [(span["ts"] - origin) / 1000 for span in own]
        places, widths = [rows[span["tid"]] for span in own], [span["dur"] / 1000 for span in own]
        axes.barh(places, widths, left=starts, color=colour, label=name, edgecolor="white", lw=0.3)
    axes.invert_yaxis()
    axes.set_xlabel("ms")
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1])

"""An unchanged Trainer script on samples with latency, with and without `run --set`."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from bench.compare import InTurns
from bench.report import Report

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("transformers") is None, reason="run `make bench-trainer`"
)

# It knows nothing of shmloader. Each sample takes 20 ms to arrive, as from an object store.
SCRIPT = """
import json, time, torch, transformers

class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 1024

    def __getitem__(self, index):
        time.sleep(0.02)
        ids = torch.randint(1000, (16,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": ids, "labels": index % 2}

if __name__ == "__main__":
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=1000, hidden_size=32, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=64, max_position_embeddings=16)
    arguments = transformers.TrainingArguments(
        "output", num_train_epochs=1, per_device_train_batch_size=32, dataloader_num_workers=2,
        logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True)
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(model, arguments, train_dataset=Remote())
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    print(json.dumps([seconds, [step["loss"] for step in trainer.state.log_history[:-1]]]))
"""
COMMANDS = {
    "python train.py": [],
    "run --set fetch_concurrency=32": ["-m", "shmloader", "run", "--set", "fetch_concurrency=32"],
}
TARGET = 5


def train(folder: Path, words: list[str]) -> tuple[float, list[float]]:
    """The seconds in `Trainer.train`, and each step's loss."""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    environment |= {"HF_HUB_OFFLINE": "1", "USE_TF": "0"}
    command = [sys.executable, *words, "train.py"]
    output = subprocess.check_output(command, cwd=folder, env=environment, text=True, timeout=300)
    seconds, losses = json.loads(output.splitlines()[-1])
    return seconds, losses


def test_the_job(in_turns: InTurns, report: Report, tmp_path: Path) -> None:
    (tmp_path / "train.py").write_text(SCRIPT)
    sides = {name: functools.partial(train, tmp_path, words) for name, words in COMMANDS.items()}
    results = in_turns(sides)
    for (_, stocks_losses), (_, our_losses) in zip(*results.values(), strict=True):
        assert len(our_losses) == 32
        assert our_losses == stocks_losses
    times = {name: sorted(seconds for seconds, _ in runs) for name, runs in results.items()}
    stocks_s = statistics.median(times["python train.py"])
    header = "A Trainer epoch, 20 ms a sample", "s", "Spread", "Times stock", f"Target {TARGET}"
    for name, seconds in times.items():
        median, outcome = statistics.median(seconds), ""
        if COMMANDS[name]:
            outcome = "met" if stocks_s / median >= TARGET else "MISSED"
        spread = f"{seconds[0]:.2f} to {seconds[-1]:.2f}"
        report.row(header, name, f"{median:.2f}", spread, f"{stocks_s / median:.1f}", outcome)

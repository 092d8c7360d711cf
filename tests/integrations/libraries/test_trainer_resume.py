"""With `batch_seed`, a Trainer that is killed goes on with the losses of one that never stopped."""

import json
import signal
import sys

import pytest

from support.processes import run

STEPS, SAVED, KILLED = 18, 8, 10  # An epoch has six steps.
JOB = f"""
import json, os, signal, sys
import torch, transformers

def train(folder, killed_at=None, resume=False):
    class Record(transformers.TrainerCallback):
        def on_log(self, arguments, state, control, logs, **_):
            if "loss" in logs:
                with open(f"{{folder}}.jsonl", "a") as file:
                    print(json.dumps([state.global_step, logs["loss"]]), file=file)
            if state.global_step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)

    transformers.set_seed(0)
    config = transformers.BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1,
                                     num_attention_heads=1, intermediate_size=8)
    arguments = transformers.TrainingArguments(
        folder, max_steps={STEPS}, save_steps={SAVED}, logging_steps=1, learning_rate=0.01,
        per_device_train_batch_size=4, dataloader_num_workers=2, use_cpu=True, report_to=[],
        disable_tqdm=True)
    masks = transformers.DataCollatorForLanguageModeling(transformers.BertTokenizer("vocab.txt"))
    transformers.Trainer(
        transformers.BertForMaskedLM(config), arguments, data_collator=masks, callbacks=[Record],
        train_dataset=[{{"input_ids": row}} for row in torch.randint(5, 32, (24, 32)).tolist()],
    ).train(resume_from_checkpoint=resume)

torch.set_num_threads(1)
if sys.argv[1] == "start":
    train("unbroken")
    train("broken", killed_at={KILLED})
else:
    train("broken", resume=True)
"""


@pytest.mark.patches
@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    "options",
    [["--set", "batch_seed=0"], pytest.param([], marks=pytest.mark.release)],
    ids=["batch_seed", "without"],
)
def test_a_killed_masked_lm_job_repeats_its_losses_only_with_batch_seed(tmp_path, options):
    def losses(name):
        return list(map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines()))

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(27))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "train.py").write_text(JOB)
    command = [sys.executable, "-m", "shmloader", "run", *options, "train.py"]
    run([*command, "start"], code=-signal.SIGKILL, cwd=tmp_path)
    whole = losses("unbroken")
    assert len(whole) == STEPS
    assert losses("broken") == whole[:KILLED]
    run([*command, "resume"], cwd=tmp_path)
    resumed = losses("broken")[KILLED:]
    assert [step for step, _ in resumed] == [*range(SAVED + 1, STEPS + 1)]
    if options:
        assert resumed == whole[SAVED:]
    else:
        assert resumed != whole[SAVED:]

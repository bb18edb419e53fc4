"""Checks that other people's trainers, unmodified, end with the weights of one CPU.

PYTHONPATH=tests PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 python tests/distributed/ranks/frameworks.py FOLDER
"""

import os
import pathlib
import sys

import torch
import torch.nn.functional as F
from support import jobs
from torch.utils.data import DataLoader, TensorDataset

import torch_xla.debug.metrics as met
import torch_xla.distributed.xla_multiprocessing as xmp

FOLDER, SIZE = pathlib.Path(sys.argv[1]), int(os.environ["CPU_NUM_DEVICES"])


def loader():
    """However the ranks divide each run of `jobs.BATCH` samples, a step sees all of it."""
    images, labels = zip(*map(jobs.batch, range(jobs.STEPS)), strict=True)
    return DataLoader(TensorDataset(torch.cat(images), torch.cat(labels)), jobs.BATCH // SIZE)


def check_accelerate():
    from accelerate import Accelerator

    def main(index):
        accelerator, model = Accelerator(), jobs.make_model()
        assert (accelerator.device.type, accelerator.num_processes) == ("xla", SIZE)
        model, optimizer, batches = accelerator.prepare(model, jobs.make_optimizer(model), loader())
        for images, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
        assert accelerator.gather(torch.tensor([index], device="xla")).tolist() == list(range(SIZE))
        jobs.assert_as_on_one_cpu(accelerator.unwrap_model(model).state_dict())
        assert not met.executed_fallback_ops()

    xmp.spawn(main, start_method="fork")


def check_transformers_trainer_trains_saves_and_resumes():
    import transformers

    tokens = torch.randint(20, (4, 8), generator=torch.Generator().manual_seed(0))
    labels = tokens.index_fill(1, torch.tensor(0), -100)  # The Trainer would count a first token in its mean.
    samples = [{"input_ids": row, "labels": wanted} for row, wanted in zip(tokens, labels, strict=True)]

    def make_model():
        sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
        config = transformers.GPT2Config(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
        return jobs.fill(transformers.GPT2LMHeadModel(config))

    def main(index, resume_from):
        options = {
            "max_steps": 4,
            "save_steps": 2,
            "learning_rate": 0.01,
            "adam_epsilon": 1e-4,
            "report_to": [],
        }
        arguments = transformers.TrainingArguments(
            str(FOLDER), per_device_train_batch_size=4 // SIZE, **options
        )
        trainer = transformers.Trainer(make_model(), arguments, train_dataset=samples)
        trainer.train(resume_from)
        assert trainer.model.device.type == "xla" and not met.executed_fallback_ops()
        trainer.save_model(str(FOLDER / "final"))

    expected = make_model()
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01, eps=1e-4, weight_decay=0)
    for step in range(4):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 4)
        expected(tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(expected.parameters(), 1)
        optimizer.step()
    for resume_from in (None, str(FOLDER / "checkpoint-2")):
        xmp.spawn(main, (resume_from,), start_method="fork")
        saved = transformers.GPT2LMHeadModel.from_pretrained(FOLDER / "final")
        torch.testing.assert_close(saved.state_dict(), expected.state_dict(), atol=1e-4, rtol=1e-4)


def check_lightning():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = jobs.make_model()

        def training_step(self, batch):
            assert batch[0].is_xla == wants_xla
            loss = F.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return jobs.make_optimizer(self.model)

    wants_xla, module = bool(os.environ.get("PJRT_DEVICE")), Classifier()
    sampled = torch.utils.data.DistributedSampler

    def own_loader():
        data = loader().dataset
        return DataLoader(
            data, jobs.BATCH // SIZE, sampler=sampled(data, SIZE, trainer.global_rank, shuffle=False)
        )

    module.train_dataloader = own_loader
    trainer = lightning.Trainer(
        max_epochs=1, default_root_dir=FOLDER, logger=False, enable_progress_bar=False
    )
    trainer.fit(module)
    jobs.assert_as_on_one_cpu(module.model.state_dict())


if __name__ == "__main__":
    jobs.run_checks(globals())

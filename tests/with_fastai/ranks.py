"""Checks that each rank's learner ends as one on the CPU does, with the ranks' batches together.

PYTHONPATH=tests CPU_NUM_DEVICES=2 python tests/with_fastai/ranks.py FOLDER
"""

import os
import sys

import learners
import pytest
import torch
import torch.distributed as dist
from fastai.text.data import LMDataLoader
from fastai.vision import all as fa
from learners import BATCH, assert_same, loaders, small
from support import jobs
from torch.utils.data import DataLoader, DistributedSampler

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla.distributed import xla_backend  # noqa: F401

SIZE = int(os.environ["CPU_NUM_DEVICES"])
OWN = BATCH // SIZE


def on_ranks(dls=None, **options):
    """Each rank starts from weights of its own."""
    return small(dls or loaders(OWN), jobs.make_model(xr.global_ordinal()), **options).to_xla()


def fit_both(learn, expected, *arguments):
    for each in (learn, expected):
        each.fit_one_cycle(*arguments)
    assert_same(learn, expected)


def assert_ranks_agree(value):
    first, *others = xm.mesh_reduce("agree", value, list)
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)


def check_weights_losses_and_metrics_are_those_of_one_cpu():
    pair = on_ranks(cbs=fa.GradientClip(0.5)), small(cbs=fa.GradientClip(0.5))
    for learn in pair:
        learn.recorder.train_metrics = True
    fit_both(*pair, 2)


def check_each_rank_validates_only_its_share_and_metrics_are_exact():
    sizes = []
    for count in (1, BATCH, 2 * BATCH - 1):
        learn = on_ranks(loaders(OWN, valid=count))
        learn.model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
        assert list(learn.validate()) == pytest.approx(list(small(loaders(valid=count)).validate()), 1e-5)
    assert sizes == [1, OWN, OWN, OWN]


def check_shuffled_epochs_use_each_sample_once():
    fa.set_seed(xr.global_ordinal())
    seen = []
    note = fa.Callback(after_step=lambda self: seen.extend(self.x[:, 0, 0, 0].tolist()))
    on_ranks(loaders(OWN, train=4 * BATCH + OWN, shuffle=True, drop_last=True, num_workers=2)).fit(
        2, cbs=note
    )
    halves = seen[: 4 * OWN], seen[4 * OWN :]
    first, second = (xm.mesh_reduce("seen", half, lambda parts: set().union(*parts)) for half in halves)
    assert len(seen) == 8 * OWN and len(first) == len(second) == 4 * BATCH and halves[0] != halves[1]


def check_a_short_last_round_is_filled_from_the_start():
    learn, expected = on_ranks(loaders(OWN, train=2 * BATCH - 1)), small(loaders(train=2 * BATCH - 1))
    data = expected.dls.train.dataset
    expected.dls.loaders[0] = fa.DataLoader([*data, data[0]], BATCH)
    fit_both(learn, expected, 1)


def check_pytorch_loaders_and_accumulation():
    def plain(batch):
        return fa.DataLoaders(*(DataLoader(loader.dataset, batch) for loader in loaders()))

    learn = on_ranks(plain(OWN), cbs=fa.GradientAccumulation(2 * OWN))
    fit_both(learn, small(plain(BATCH), cbs=fa.GradientAccumulation(2 * BATCH)), 1)


def check_one_rank_can_predict_alone():
    learn = on_ranks()
    if xr.global_ordinal() == SIZE - 1:
        torch.testing.assert_close(learn.get_preds(), small().get_preds())


def check_lr_find_leaves_no_trace():
    learn = on_ranks()
    learn.lr_find(1e-3, 1, num_it=6, suggest_funcs=None, show_plot=False)
    fit_both(learn, small(), 1)


def check_ranks_stop_early_together_and_load_the_best_model():
    callbacks = [fa.SaveModelCallback(min_delta=100), fa.EarlyStoppingCallback(min_delta=100), fa.CSVLogger()]
    learn = small(loaders(OWN), learners.with_batch_norm(xr.global_ordinal())).to_tpu_distributed()
    learn.fit(5, cbs=callbacks)
    assert learn.epoch == 1 and len(fa.Path("history.csv").readlines()) == 3
    best = list(learn.recorder.values[0][1:])
    assert list(learn.validate()) == pytest.approx(best)
    assert_ranks_agree(learn.model.state_dict())


def check_an_overflow_on_one_rank_skips_the_step_on_all():
    def overflow(self):
        if self.iter == 0 and xr.global_ordinal() == 1:
            self.learn.loss_grad = self.loss_grad * 1e30

    learn = on_ranks(cbs=fa.Callback(before_backward=overflow)).to_fp16(init_scale=256)
    scales = []
    learn.fit(1, cbs=fa.Callback(after_train=lambda self: scales.append(self.scaler.get_scale())))
    assert scales == [128]
    assert_ranks_agree(learn.model.state_dict())


def check_vision_learner_with_augmentation_exports_what_every_rank_has():
    fa.set_seed(xr.global_ordinal())
    dls = learners.pictures(fa.Path("pictures"), 4, batch_tfms=[*fa.aug_transforms(), fa.Normalize()])
    learn = learners.tiny_vision_learner(dls).to_xla()
    learn.fit(1)
    assert not met.executed_fallback_ops()
    logged = list(learn.final_record[1:])
    learn.export()
    xm.rendezvous("exported")
    loaded = fa.load_learner("pictures/export.pkl")
    files = list(dls.valid.items)
    assert list(loaded.validate(dl=loaded.dls.test_dl(files, with_labels=True))) == pytest.approx(
        logged, 1e-3
    )
    torch.testing.assert_close(loaded.model.state_dict(), learn.model.state_dict(), check_device=False)


def check_data_that_cannot_be_divided_is_refused_on_every_rank():
    def split_by_rank():
        block = fa.DataBlock(
            (fa.ImageBlock, fa.CategoryBlock),
            get_items=fa.get_image_files,
            get_y=fa.parent_label,
            splitter=fa.RandomSplitter(seed=xr.global_ordinal()),
        )
        return block.dataloaders("pictures", bs=4, num_workers=0)

    data = learners.samples(0, BATCH)
    sampled = DataLoader(data, OWN, sampler=DistributedSampler(data, SIZE, xr.global_ordinal()))
    text = LMDataLoader([torch.arange(50)], bs=2, seq_len=4, num_workers=0)
    for dls, error, message in [
        (split_by_rank(), ValueError, "give a random splitter a seed"),
        (loaders(OWN, train=OWN, drop_last=True), ValueError, "cannot fill a batch"),
        (loaders(None), TypeError, "with a batch size"),
        (fa.DataLoaders(text, text), TypeError, "each batch continues the last"),
        (fa.DataLoaders(sampled, sampled), TypeError, "remove the DistributedSampler"),
    ]:
        with pytest.raises(error, match=message):
            on_ranks(dls).fit(1)


class OwnCallback(fa.Callback):
    """What people wrote for TPUs, without `to_xla`."""

    def before_fit(self):
        self.learn.dls.to("cpu")._device = xm.xla_device()
        self.model.to(xm.xla_device())

    def before_train(self):
        self.learn.dl = pl.ParallelLoader(self.dl, [xm.xla_device()]).per_device_loader(xm.xla_device())

    def before_step(self):
        xm.optimizer_step(self.opt)
        raise fa.CancelStepException

    def before_validate(self):
        self.before_train()


def own_share(data):
    return data[xr.global_ordinal() :: SIZE]


def check_a_users_own_callback():
    dls = loaders()
    dls.loaders[0] = fa.DataLoader(own_share(dls.train.dataset), OWN)
    learn, expected = small(dls, cbs=OwnCallback()), small()
    for each in (learn, expected):
        each.fit(2)
        each.recorder.values = [row[1:] for row in each.recorder.values]  # The training loss is one rank's.
    assert_same(learn, expected)


def check_an_optimizer_wrapped_as_in_fastai_1():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(inner, name, None)

    model = jobs.make_model().to(xm.xla_device())
    inner = jobs.make_optimizer(model)
    jobs.assert_as_on_one_cpu(
        jobs.train(model, jobs.own_batches(), xm.optimizer_step, Wrapper()).state_dict()
    )


def check_beside_a_process_group():
    expected, predictions = small(), small().get_preds()  # Before fastai would gather these too.
    expected.fit_one_cycle(1)
    dist.init_process_group("xla", init_method="xla://")
    learn = on_ranks()
    learn.fit_one_cycle(1)
    assert_same(learn, expected)
    torch.testing.assert_close(small(loaders(OWN)).to_xla().get_preds(), predictions)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    learners.write_pictures(fa.Path("pictures"))
    xmp.spawn(lambda index: jobs.run_checks(globals()), start_method="fork")

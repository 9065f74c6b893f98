"""The same small training in Hugging Face's Trainer and in Lightning. Each imports its framework on use."""

import functools
import os
import sys
from types import SimpleNamespace

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

STEPS, MAX_NORM, DECAY = 8, 0.2, 0.5
ROWS = torch.randn(32, 64, 16, generator=torch.Generator().manual_seed(0))


class Killed(Exception):
    pass


class Net(nn.Module):
    def __init__(self, dies_at=None, adamw=None):
        super().__init__()
        self.adamw = adamw  # replaces the framework's own
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            *(m for _ in range(12) for m in (nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()))
        )
        self.dies_at, self.losses, self.validations = dies_at, [], []

    def forward(self, x, labels=None):
        if self.training and len(self.losses) == self.dies_at:
            raise Killed
        loss = (self.layers(x.repeat(1, 16, 1)).mean(1) - x[:, 0]).square().mean()
        (self.losses if self.training else self.validations).append(loss.item())
        return {"loss": loss}


def callback_for(framework, **options):
    import importlib

    return importlib.import_module(f"stepkit.integrations.{framework}").StepkitCallback(**options)


def _transformers(net, callback, folder, resumes):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        max_grad_norm=9 if callback else MAX_NORM,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"x": rows, "labels": 0} for rows in ROWS]
    trainer = transformers.Trainer(
        net, arguments, train_dataset=data, eval_dataset=data[:1], callbacks=[callback] if callback else None
    )
    if net.adamw:
        trainer.optimizer = net.adamw(net.parameters(), 0.01, weight_decay=0)
    trainer.train(resume_from_checkpoint=os.path.join(folder, "checkpoint-4") if resumes else None)
    return trainer.state.log_history, trainer.evaluate


def _lightning(net, callback, folder, resumes, sharded=False):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import FSDPModule, fully_shard

    class Learner(lightning.LightningModule):
        def configure_model(self):
            if sharded and not isinstance(self.net, FSDPModule):
                for module in (*self.net.layers[::3], self.net):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def training_step(self, rows):
            return self.net(rows)["loss"]

        def validation_step(self, rows):
            self.net(rows)

        def configure_optimizers(self):
            return (net.adamw or torch.optim.AdamW)(self.parameters(), 0.01)

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            logs.append(metrics)

    learner, logs, ranks = Learner(), [], int(os.environ.get("WORLD_SIZE", 1))
    learner.net = net
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if sharded else "auto",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=9 if callback else MAX_NORM,
        callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1), *filter(None, [callback])],
        logger=Logger(folder),
        log_every_n_steps=1,
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = [torch.utils.data.DataLoader(rows, 2) for rows in (ROWS[: 16 * ranks], ROWS[:1])]
    trainer.fit(learner, *loaders, ckpt_path=os.path.join(folder, "step=4.ckpt") if resumes else None)
    return logs, lambda: trainer.validate(learner, loaders[1], verbose=False)


_RUNS = {"transformers": _transformers, "lightning": _lightning}


def train(framework, callback, folder, resumes=False, dies_at=None, adamw=None):
    """With no callback the framework clips. `averages` are in float64, from each update's weights."""
    net = Net(dies_at, adamw)
    averages = [p.detach().double() for p in net.parameters()]

    def average(*_):
        for each, p in zip(averages, net.parameters(), strict=True):
            each.lerp_(p.detach().double(), 1 - DECAY)

    with register_optimizer_step_post_hook(average):
        logs, validate = _RUNS[framework](net, callback, str(folder), resumes)
    return SimpleNamespace(net=net, averages=averages, logs=logs, validate=validate)


def _compare_with_stock(framework, folder, sharded):
    """Under torchrun. The stock run is under DDP either way."""
    stock = train(framework, None, f"{folder}/stock")
    options = {"budget": "1GiB", "max_norm": MAX_NORM, "ema_decay": DECAY, "profile": True}
    results = [stock.net.losses, stock.averages]
    run = functools.partial(_lightning, sharded=True) if sharded else _RUNS[framework]
    for resumes in (False, True):
        net, callback = Net(), callback_for(framework, **options)
        run(net, callback, folder, resumes)
        averages = callback.ema.state_dict()["averages"]
        results += [net.losses, [each.full_tensor() for each in averages] if sharded else averages]
    torch.save(results, f"{folder}/rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    _compare_with_stock(sys.argv[1], sys.argv[3], sharded=sys.argv[2] == "fsdp2")
    # Gloo's threads abort the process if they free a collective's tensors while Python is exiting.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()

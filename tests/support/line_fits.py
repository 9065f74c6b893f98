"""A linear model that is trained for a few steps, in Trainer or Lightning, behind one interface."""

import atexit
import importlib
import sys
from pathlib import Path

import lightning
import torch
from framework_runs import DECAY, callback_for
from torch import nn
from torch.utils.data import DataLoader

from stepkit.torch import gather_params

STEPS = 6
ROWS = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Line(nn.Module):
    """`scored` is the weight that the last evaluation saw. `fault` may replace the loss of a batch."""

    def __init__(self, fault=None):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.fault, self.scored, self.seen = nn.Linear(3, 1, bias=False), fault, None, []

    def forward(self, x, labels=None):
        loss = (self.layer(x).float() - x.sum(1, keepdim=True) * 5).square().mean()
        if not self.training:
            self.scored = self.weight()
            return {"loss": loss, "logits": self.layer(x)}
        self.seen.append(self.weight())
        return {"loss": self.fault(len(self.seen), x, loss) if self.fault else loss}

    def weight(self):
        return gather_params(self).clone()


def average_of(weights):
    """In float64, from the first weight and the weight after each update."""
    average = weights[0].double()
    for weight in weights[1:]:
        average = DECAY * average + (1 - DECAY) * weight.double()
    return average.float()


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


class Rewriting(torch.optim.SGD):
    """As a schedule-free optimizer does, it rewrites the weights when its mode changes."""

    def __init__(self, parameters):
        super().__init__(parameters, 0.05)
        self.param_groups[0]["trains"] = True

    def train(self, trains=True):
        if (group := self.param_groups[0])["trains"] != trains:
            group["trains"] = trains
            group["params"][0].detach().add_(-1 if trains else 1)

    def eval(self):
        self.train(False)


class Learner(lightning.LightningModule):
    def __init__(self, line=None, optimizer=sgd):
        super().__init__()
        self.line, self.make_optimizer, self.batch_size = line or Line(), optimizer, 4

    def training_step(self, rows):
        return self.line(rows)["loss"]

    def validation_step(self, rows):
        self.log("loss", self.line(rows)["loss"])

    def test_step(self, rows):
        self.log("loss", self.line(rows)["loss"])

    def predict_step(self, rows):
        self.line(rows)

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())

    def train_dataloader(self):
        return DataLoader(ROWS, batch_size=self.batch_size)

    def val_dataloader(self):
        return DataLoader(ROWS[:4], batch_size=4)

    test_dataloader = predict_dataloader = val_dataloader


class InLightning:
    """It validates after every third step."""

    def __init__(self, folder, callbacks, line=None, optimizer=sgd, scaler=None, module=Learner, **options):
        if scaler:
            options["plugins"] = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        defaults = {"max_steps": STEPS, "limit_train_batches": 3, "enable_checkpointing": False, **QUIET}
        self.module = module(line, optimizer)
        self.line, self.folder = self.module.line, Path(folder)
        self.trainer = lightning.Trainer(
            accelerator="cpu", default_root_dir=folder, callbacks=callbacks, **defaults | options
        )

    def fit(self, checkpoint=None):
        self.trainer.fit(self.module, ckpt_path=checkpoint)
        return self

    def score(self, call="test", **options):
        getattr(self.trainer, call)(self.module, **options)
        return self.line.scored

    def save(self):
        self.trainer.save_checkpoint(self.folder / "saved.ckpt")

    def saved(self):
        checkpoint = torch.load(self.folder / "saved.ckpt")
        (average,) = checkpoint["callbacks"]["StepkitCallback"]["ema"]["averages"]
        return checkpoint["state_dict"]["line.layer.weight"][0], average[0]


class InTransformers:
    """It evaluates after every third step."""

    def __init__(self, folder, callbacks, line=None, optimizer=sgd, scaler=None, **options):
        import transformers  # here, to spare each spawned rank the seconds that it takes

        defaults = {
            **{"max_steps": STEPS, "per_device_train_batch_size": 4, "lr_scheduler_type": "constant"},
            **{"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "no", "save_steps": 3},
            **{"use_cpu": True, "report_to": "none", "disable_tqdm": True},
        }
        self.line, self.folder = line or Line(), Path(folder)
        self.data = [{"x": row, "labels": 0} for row in ROWS]
        self.trainer = transformers.Trainer(
            self.line,
            transformers.TrainingArguments(str(folder), **defaults | options),
            train_dataset=self.data,
            eval_dataset=self.data[:4],
            callbacks=callbacks,
            optimizers=(optimizer and optimizer(self.line.parameters()), None),
        )
        self.trainer.accelerator.scaler = scaler

    def fit(self, checkpoint=None):
        self.trainer.train(checkpoint and str(checkpoint))
        return self

    def score(self, call="evaluate"):
        getattr(self.trainer, call)(self.data[:4])
        return self.line.scored

    def save(self):
        self.trainer.save_model(str(self.folder / "saved"))

    def saved(self, name="saved"):
        from safetensors.torch import load_file

        (average,) = torch.load(self.folder / name / "stepkit_ema.pt")["averages"]
        return load_file(self.folder / name / "model.safetensors")["layer.weight"][0], average[0]


RUNS = {"lightning": InLightning, "transformers": InTransformers}


def at(framework, hook, action):
    """A callback that calls `action()` in that hook."""
    from transformers import TrainerCallback

    base = lightning.Callback if framework == "lightning" else TrainerCallback
    return type("Other", (base,), {hook: lambda *_, **__: [action(), None][1]})()


def _with_children(folder, strategy):
    """The children of `fit` train, and those of `test` score. This process sees only their results."""
    callback = callback_for("lightning", ema_decay=DECAY)
    run = InLightning(folder, [callback], strategy=strategy, devices=2, module=Reporting).fit()
    run.save()
    (result,) = run.trainer.test(run.module, verbose=False)
    torch.save([run.saved(), run.line.weight(), result["weight"]], Path(folder, "results.pt"))


class Reporting(Learner):
    def setup(self, stage):
        # Lightning leaves Gloo's threads running. One that frees a tensor while Python exits aborts the rank.
        atexit.register(torch.distributed.destroy_process_group)

    def on_train_end(self):
        if self.trainer.is_global_zero:
            torch.save([*self.line.seen, self.line.weight()], Path(self.trainer.default_root_dir, "seen.pt"))

    def test_step(self, rows):
        self.log("weight", self.line.weight()[0], sync_dist=True)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        Path(sys.argv[1], name).mkdir()
        package, _, strategy = name.rpartition(".")
        if package:  # Lightning's other package has its own copy of every class.
            lightning = importlib.import_module(package)
            Learner.__bases__ = (lightning.LightningModule,)
        _with_children(Path(sys.argv[1], name), strategy)

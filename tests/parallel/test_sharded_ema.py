"""An EMA of a sharded model, and all else that writes its weights, against the whole model."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from parallel_models import through_a_file
from sharded_models import WAYS, Net, assert_close, batch, shard

from stepkit.torch import EMA, gather_params, scatter_params

pytestmark = pytest.mark.subprocess
EXACT = {"rtol": 0, "atol": 0}


def train(model, ema, steps):
    for step in steps:
        model(batch(step)).backward()
        (optimizer := torch.optim.SGD(parameters_of(model), 0.1)).step()
        optimizer.zero_grad()
        ema.update()


def parameters_of(model):
    return model.state_dict(keep_vars=True).values()


def averages_and_writes(rank, size, way):
    results = []
    for is_sharded, is_given_tensors in ((False, False), (True, False), (True, True)):
        ema = EMA(model := Net(), 0.5)
        if is_sharded:
            shard(model, way, size)
        ema = EMA(list(model.parameters()), 0.5) if is_given_tensors else ema
        evaluate, losses = torch.no_grad()(lambda model=model: model(batch(9)).item()), []
        for step in range(2):
            train(model, ema, [step])
            losses.append(evaluate())
            with ema.applied():
                losses.append(evaluate())
                inside = model.state_dict()
                evaluate()
            losses.append(evaluate())
        if not is_given_tensors:
            assert_close(ema.model_state_dict(), results[0][1] if results else inside)
        flat = gather_params(model)
        ema.copy_to()
        losses.append(evaluate())
        ema.copy_to(plain := Net(seed=1))
        scatter_params(model, flat * 0.5)
        results.append(([*losses, evaluate(), plain(batch(9)).item()], inside))
    for losses, inside in results[1:]:
        assert losses == pytest.approx(results[0][0], rel=1e-5)
        assert_close(inside, results[0][1])


@pytest.mark.parametrize(("way", "size"), [("FSDP2", 2), *((way, 4) for way in WAYS)])
@pytest.mark.slow(but="FSDP2-2")
def test_every_write_reaches_the_gathered_copies(processes, way, size):
    processes(size).run(averages_and_writes, way)


def resumes(rank, size, way, folder):
    model = shard(Net(), way, size)
    train(model, ema := EMA(model, 0.9, warmup=True), range(2))
    dcp.save({"model": model, "ema": ema}, checkpoint_id=folder)
    files = [None] * size
    dist.all_gather_object(files, own := through_a_file(ema.state_dict()))
    train(model, ema, range(2, 4))
    expected = {name: value.full_tensor() for name, value in ema.model_state_dict().items()}
    for from_dcp in (True, False):
        its_ema = EMA(resumed := shard(Net(seed=1), way, size))
        dcp.load({"model": resumed, "ema": its_ema} if from_dcp else {"model": resumed}, checkpoint_id=folder)
        if not from_dcp:
            with pytest.raises(ValueError, match="shard of another rank"):
                its_ema.load_state_dict(files[rank ^ 1])
            its_ema.load_state_dict(own)
        train(resumed, its_ema, range(2, 4))
        assert_close(its_ema.model_state_dict(), expected, **EXACT)
    return expected


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("way", "size"), [("FSDP2", 2), ("FSDP2 and TP", 4)])
def test_it_resumes_bit_for_bit_and_in_one_process(processes, way, size, tmp_path):
    expected = processes(size).run(resumes, way, tmp_path)[0]
    ema = EMA(model := Net(seed=1))
    dcp.load({"model": model, "ema": ema}, checkpoint_id=tmp_path)
    train(model, ema, range(2, 4))
    assert_close(ema.model_state_dict(), expected)


def saves_stages(rank, size, folder):
    saved, loaded = (torch.nn.ModuleDict({str(rank): Net(seed=rank + seed)}) for seed in (0, 5))
    dcp.save({"ema": EMA(saved)}, checkpoint_id=folder)
    dcp.load({"ema": (ema := EMA(loaded))}, checkpoint_id=folder)
    assert_close(ema.model_state_dict(), saved.state_dict(), **EXACT)


def test_each_pipeline_stage_gets_its_own_averages_back(pair, tmp_path):
    pair.run(saves_stages, tmp_path)

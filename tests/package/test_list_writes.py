"""The kernels that announce writes to lists of tensors end a copy-on-write state, and change no result."""

import subprocess
import sys

import pytest
import torch

from stepkit.torch._compat.list_writes import announce_list_writes


def skipped_update(weight):
    """On the CPU it asks for no address, as a GPU's kernel asks for none to write to."""
    options = {"weight_decay": 0.0, "momentum": 0.0, "lr": 1.0, "dampening": 0.0}
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([weight], [torch.ones(4)], [], **options, **flags, found_inf=torch.ones(()))


def updates():
    results = []
    for options in ({"foreach": True}, {"fused": True}):
        for kind in (torch.optim.AdamW, torch.optim.SGD):
            torch.manual_seed(0)
            model = torch.nn.Linear(8, 8)
            optimizer = kind(model.parameters(), lr=0.1, weight_decay=0.1, **options)
            for _ in range(3):
                model(torch.randn(2, 8)).square().sum().backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
            results += model.parameters()
    mixed = [torch.eye(2).to_sparse(), torch.ones(2, device="meta"), torch.ones(2, dtype=torch.int64) << 60]
    torch._foreach_mul_(mixed, 3)
    traced = [torch.ones(3), torch.ones(2)]
    torch.compile(lambda each: torch._foreach_add_(each, 0.5), backend="aot_eager", fullgraph=True)(traced)
    return [each.to_dense().tolist() for each in (*results, mixed[0], mixed[2], *traced)]


def main():
    expected, weight = updates(), torch.ones(4)._lazy_clone()
    skipped_update(weight)
    assert torch._C._is_cow_tensor(weight)
    announce_list_writes()
    skipped_update(weight)
    assert not torch._C._is_cow_tensor(weight)
    torch.compiler.reset()
    assert updates() == expected


@pytest.mark.subprocess
@pytest.mark.slow
def test_in_a_process_that_has_not_had_them():
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    main()

"""What autograd can save, and when it can ask for it."""

import os
import weakref

import numpy as np
import pytest
import torch

SIDE = 128
BYTES = 4 * SIDE * SIDE
torch.ones(1).tanh()  # if several threads make its first call together, PyTorch's can give other bits


class Keep(torch.autograd.Function):
    """Saves tensors, and hands them to a function in backward."""

    @staticmethod
    def forward(context, x, receive, tensors):
        context.receive = receive
        context.save_for_backward(*tensors)
        return x.clone()

    @staticmethod
    def backward(context, grad):
        context.receive(*context.saved_tensors)
        return grad, None, None


def chain(x, length=8):
    """Saves `length` tensors of the size of x."""
    for _ in range(length):
        x = x.tanh()
    return x


@pytest.fixture
def x(tier):
    torch.manual_seed(0)
    return torch.nn.Parameter(torch.randn(SIDE, SIDE).to(tier.device))


@pytest.fixture
def same(tier, x):
    """Checks that some work gives the same gradient in three scheduled steps as in a plain one."""

    def check(work, budget=3 * BYTES, **options):
        work()
        expected, x.grad = x.grad, None
        scheduler = tier.scheduler(budget, **options)
        for _ in range(3):
            x.grad = None
            with scheduler:
                work()
            torch.testing.assert_close(x.grad, expected, rtol=0, atol=0)
        assert scheduler.report().moved_bytes > 0
        return scheduler

    return check


def test_a_square_and_its_transpose_share_one_copy(same, x):
    def work():
        y = x * 2
        y = y * y.t()
        chain(y).sum().backward()

    assert same(work).trace().sizes == (BYTES,) * 9


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y[3:, 5::2],
        lambda y: y[1, 1],
        lambda y: y[:1].expand(7, 9, -1),
        lambda y: y[:0],
        lambda y: y.view(torch.int16)[1:],
        lambda y: y.view(torch.complex64).conj(),
        lambda y: y.view(torch.complex64).conj().imag,
        lambda y: y > 0,
    ],
)
def test_each_view_comes_back_as_it_was(same, x, view):
    def receive(restored):
        expected = view(x * 2)
        assert (restored.stride(), restored.storage_offset()) == (
            expected.stride(),
            expected.storage_offset(),
        )
        torch.testing.assert_close(restored, expected, rtol=0, atol=0)

    same(lambda: chain(Keep.apply(x, receive, [view(x * 2)])).sum().backward())


def test_a_reused_address_is_a_new_buffer(tier, same, x):
    def work():
        y, addresses = x, set()
        for _ in range(200):
            y = (y[:4] * 1.5).sin()
            addresses.add(y.grad_fn._saved_self.data_ptr())
        y.sum().backward()
        counts.append(len(addresses))

    counts = []
    # Where all memory counts, so do the gradients of x.
    assert len(same(work, BYTES // 8 if tier.exact else BYTES).trace().sizes) == counts[0] == 200
    assert min(counts) < 200 or "asan" in os.environ.get("LD_PRELOAD", "")  # which holds freed memory back


def test_memory_is_really_freed_but_not_while_the_program_holds_it(tier, x):
    with tier.scheduler(4 * BYTES):
        dropped, held = x.tanh(), x.exp()
        memories = [weakref.ref(tensor.untyped_storage()) for tensor in (dropped, held)]
        loss = chain(dropped + held).sum()
        del dropped
        loss = loss + chain(x).sum()
        assert [memory().nbytes() for memory in memories] == [0, BYTES]
        loss.backward()
    assert torch.equal(held, x.exp())


def test_a_view_of_an_unpacked_tensor_outlives_its_node(same, x):
    def work():
        rows = []
        chain(Keep.apply(chain(x), lambda y: rows.append(y[5]), [x * 2])).sum().backward()
        chain(x).sum().backward()
        assert torch.equal(rows[0], x[5] * 2)

    same(work)


def test_backward_right_behind_the_copies(same, x):
    same(lambda: chain(x.repeat(8, 8), 4).sum().backward(), budget=2 * 64 * BYTES)


def test_a_branch_that_backward_never_reaches_is_freed_with_its_graph(same, x):
    def work():
        unused = chain(x + 1)
        chain(x).sum().backward()
        del unused

    scheduler = same(work)
    for _ in range(20):
        with scheduler:
            work()
    assert scheduler.report().host_bytes <= 16 * BYTES
    assert len(scheduler.trace().sizes) == 16


def test_weights_are_not_moved(tier, same, x):
    frozen = torch.nn.Linear(SIDE, SIDE, device=x.device).requires_grad_(False)
    scheduler = same(
        lambda: chain(frozen(torch.nn.functional.linear(x[:8], x)), 200).sum().backward(),
        BYTES // 4 if tier.exact else 2 * BYTES,  # where all memory counts, so do the gradients of x
    )
    assert set(scheduler.trace().sizes) == {BYTES // 16}


def test_inputs_larger_than_the_budget_stay_the_programs(same, x):
    data = torch.randn(40, SIDE, SIDE, device=x.device)
    same(lambda: chain(x * data[3]).sum().backward())


@pytest.mark.parametrize("swapped", [False, True])
def test_a_change_in_place_is_autograds_usual_error(tier, x, swapped):
    with tier.scheduler(3 * BYTES):
        a = x * 1 if swapped else x
        y = a * a
        with torch.no_grad():
            a.add_(1)
        del a
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            chain(y).sum().backward()


def test_a_storage_that_changes_between_two_saves(same, x):
    def work():
        y = x * 1
        unused = y.sin()
        loss = chain(x).sum() + y.mul_(3).cos().sum()
        del y, unused
        (loss + chain(x).sum()).backward()

    same(work, 4 * BYTES)


def test_retain_graph(same, x):
    def work():
        loss = chain(x).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    same(work)


@pytest.mark.parametrize("ending", ["block", "close", "del"])
def test_backward_after_the_scheduler_is_done(tier, x, ending):
    scheduler = tier.scheduler(2 * BYTES)
    with scheduler:
        loss = chain(x).sum()
    if ending == "close":
        scheduler.close()
    if ending == "del":
        del scheduler
    assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in (loss, chain(x).sum())))


def test_forward_in_one_block_and_backward_in_the_next(tier, x):
    scheduler, losses = tier.scheduler(3 * BYTES), []
    for index in range(6):
        with scheduler:
            losses.append(chain(x * index).sum())
            if index:
                (grad,) = torch.autograd.grad(losses.pop(0), x)
        if index:
            assert torch.equal(grad, torch.autograd.grad(chain(x * (index - 1)).sum(), x)[0])
            assert scheduler.report().peak_bytes <= 3 * BYTES or not tier.exact


def test_tensors_without_plain_memory_pass_through(tier, same, x):
    class Tagged(torch.Tensor):
        pass

    def work():
        others = [x.detach().to_sparse(), x.detach().as_subclass(Tagged), torch.from_numpy(np.ones(3))]
        others.append(torch.empty(3, device="meta"))

        def receive(*restored):
            assert [(t.layout, t.device, t.shape) for t in restored] == [
                (t.layout, t.device, t.shape) for t in others
            ]

        chain(Keep.apply(x, receive, others), 8 * room).sum().backward()

    room = 1 if tier.exact else 2  # a sparse copy takes five times the memory
    same(work, 3 * room * BYTES)


@pytest.mark.parametrize("options", [{"max_prefetch_bytes": 0}, {"host_budget": 5 * BYTES}])
def test_limits_that_can_be_met(same, x, options):
    report = same(lambda: chain(x).sum().backward(), **options).report()
    assert report.host_bytes <= options.get("host_budget", 8 * BYTES)


def test_backward_in_inference_mode(same, x):
    def work():
        loss = chain(x).sum()
        with torch.inference_mode():
            loss.backward()

    same(work)


def test_thousands_of_held_tensors_keep_the_trace_linear_and_can_leave_later(same, x):
    def work():
        held = [x[0]]
        for row in torch.ones(1000, SIDE, device=x.device).unbind():
            held.append((held[-1] + x[1] * row.clone()).tanh())
        total = torch.stack(held).sum()
        del held
        (total + chain(x.repeat(8, 1), 3).sum()).backward()

    trace = same(work, 17 * BYTES).trace()
    assert max(len(op.reads) + len(op.writes) for op in trace.ops) < 70


@pytest.mark.exact
def test_what_the_program_lets_go_of_last_is_still_brought_within_the_budget(tier, x):
    with tier.scheduler(3 * BYTES) as scheduler:
        masks = [torch.full_like(x, index) for index in range(100)]
        loss = sum((x * mask).sum() for mask in masks)
        del masks
    assert scheduler.report().moved_bytes >= 97 * BYTES
    assert torch.equal(torch.autograd.grad(loss, x)[0], torch.full_like(x, 4950))


@pytest.mark.exact
def test_a_step_that_fits_moves_nothing_though_a_longer_one_begins_alike(tier, x):
    scheduler, moved = tier.scheduler(4 * BYTES), []
    for length in [4, 12] * 3:
        with scheduler:
            chain(x, length).sum().backward()
        moved.append(scheduler.report().moved_bytes // BYTES)
    assert moved[::2] == [0, 0, 0]
    assert min(moved[1::2]) >= 8

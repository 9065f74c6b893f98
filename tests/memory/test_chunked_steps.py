"""When a budget runs a layer in chunks, and what that does for a step's memory."""

import contextlib
import gc

import emulated
import pytest
import ranks
import torch
from chunk_runs import level
from sharded_models import full
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import stepkit
from stepkit.swap import BudgetError
from stepkit.torch import MemoryBudget
from stepkit.torch._budget import foresight

MiB = 2**20
WORDS, WIDTH, ROWS = 4096, 32, 512
LOGITS = 4 * WORDS * ROWS
on_both = pytest.mark.parametrize(
    "tier", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
on_cpu = pytest.mark.parametrize("tier", ["cpu"], indirect=True)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        logits = self.head(self.table(tokens).tanh())
        return F.cross_entropy(logits, tokens.roll(1)), logits


def train(on, make_budget, lengths=(ROWS,) * 3, keeps_logits=False, model=None):
    """Returns the weights, each step's peak above the start, and the reports."""
    gc.collect()
    model = model or Language().to(on.name)
    optimizer, start = torch.optim.SGD(model.parameters(), lr=1), on.level()
    block, peaks, reports = make_budget(start, model, optimizer), [], []
    for length in lengths:
        peak = on.watch_peak()
        with block:
            for part in range(2):
                outputs = model(torch.arange(part, length + part, device=on.name))[: 1 + keeps_logits]
                outputs[0].backward()
                del outputs
            optimizer.step()
            optimizer.zero_grad()
        peaks.append(peak() - start)
        reports += [block.report()] if isinstance(block, MemoryBudget) else []
    return [p.numpy(force=True).copy() for p in model.parameters()], peaks, reports


def plainly(*_):
    return contextlib.nullcontext()


def within(on, size, gives_state=False, **options):
    return lambda start, *state: on.budget(start + size, *state[: 2 * gives_state], link=10, **options)


def same_bits(first, second):
    return all((a == b).all() for a, b in zip(first, second, strict=True))


@on_both
@pytest.mark.parametrize("gives_state", [False, True])
def test_every_step_fits_in_less_than_its_logits_whatever_its_length(on, gives_state):
    lengths = (ROWS, 700, 400, *[ROWS] * 7, 900)
    expected, *_ = train(on, plainly, lengths)
    with pytest.warns(UserWarning, match="from 32 to 4096 features ran in chunks") as caught:
        weights, peaks, reports = train(
            on, within(on, LOGITS * 3 // 4, gives_state), lengths, keeps_logits=True
        )
    assert len(caught) == 1
    assert max(peaks) <= LOGITS * 3 // 4
    assert all(len(report.approximations) == 1 for report in reports)
    assert "Not the plain run's bits" in str(reports[-1])
    torch.testing.assert_close(weights, expected)


@on_both
def test_a_step_that_fits_by_other_means_keeps_its_bits(on):
    expected, *_ = train(on, plainly)
    weights, peaks, reports = train(on, within(on, size := 3 * LOGITS + 3 * MiB))
    assert same_bits(weights, expected)
    assert max(peaks) <= size
    assert not any(report.approximations for report in reports)


@on_cpu
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
@pytest.mark.parametrize("is_activation", [False, True])
def test_a_write_under_autocast_allows_for_a_loss_in_float32(on, is_activation):
    class Writing(Language):
        @torch.autocast("cpu")
        def forward(self, tokens):
            wide = self.head(self.table(tokens))
            if is_activation:
                return (F.linear(F.relu(wide, inplace=True), self.table.weight.t()).float().mean(),)
            return (F.cross_entropy(wide.div_(2), tokens),)

    _, peaks, reports = train(on, within(on, size := 5 * LOGITS // 2), model=Writing())
    assert max(peaks) <= size
    assert [bool(report.approximations) for report in reports] == [not is_activation] * 3


@on_both
def test_exact_refuses_and_says_what_would_help(on):
    with pytest.raises(BudgetError, match="With exact=False"):
        train(on, within(on, LOGITS, exact=True))


@on_both
def test_without_exact_chunks_are_used_where_they_are_quicker(on):
    assert train(on, within(on, 4 * LOGITS, exact=False))[2][-1].approximations
    assert not train(on, within(on, 40 * LOGITS, exact=False))[2][-1].approximations


def test_exact_has_three_values():
    with pytest.raises(TypeError, match="exact is 'no'; expected None, True or False"):
        MemoryBudget("1GiB", exact="no")


@on_cpu
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
def test_logits_that_the_program_keeps_go_to_chunks_after_one_step(on):
    _, peaks, reports = train(on, within(on, size := 3 * LOGITS + 5 * MiB), keeps_logits=True)
    assert [bool(report.approximations) for report in reports] == [False, True, True]
    assert peaks[0] == size + reports[0].overshoot_bytes
    assert max(peaks[1:]) <= size


@on_both
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
def test_a_slightly_shorter_batch_does_not_pass_the_budget_again(on):
    size, lengths = 3 * LOGITS + 5 * MiB, (ROWS, ROWS - 8, ROWS - 16)
    _, peaks, _ = train(on, within(on, size), lengths, keeps_logits=True)
    assert peaks[0] > size >= max(peaks[1:])


@on_both
def test_what_chunks_could_not_cure_is_refused(on):
    class Model(Language):
        def forward(self, tokens):
            loss, _ = super().forward(tokens)
            return (loss * torch.ones(7 * LOGITS // 4, device=loss.device)[0],)

    with pytest.raises(BudgetError, match="cannot be swapped"):
        train(on, within(on, 4 * LOGITS), lengths=(ROWS,), model=Model().to(on.name))


@on_both
def test_a_layer_that_seemed_safe_is_not_blamed_for_another_tensor(on):
    class Model(Language):
        def forward(self, tokens):
            loss, _ = super().forward(tokens)
            return (loss + torch.ones(9 * LOGITS // 4, device=loss.device).mean(),)

    with pytest.raises(BudgetError, match="result of ones"):
        train(on, within(on, 8 * LOGITS), lengths=(ROWS, ROWS), model=Model().to(on.name))


def checked(logits, targets):
    assert not logits.isnan().any()
    return F.cross_entropy(logits, targets)


def in_parts(logits, targets):
    return sum(F.cross_entropy(logits[rows], targets[rows]) for rows in map(slice, (0, 256), (256, 512)))


def by_logsumexp(logits, targets):
    return (logits.logsumexp(-1) - logits.gather(-1, targets[:, None])[:, 0]).mean()


def entropy(logits, _):
    return torch.distributions.Categorical(logits=logits).entropy().mean()


def checked_entropy(logits, _):
    assert not logits.isnan().any()
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


@on_both
@pytest.mark.parametrize("copies", [1.4, 2.4, 3.4, 4.4])
@pytest.mark.parametrize("loss", [checked, in_parts, by_logsumexp, entropy, checked_entropy])
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
@pytest.mark.slow(but="3.4")
def test_a_larger_budget_is_not_refused_for_what_follows_the_first_read(on, loss, copies):
    class Model(Language):
        def forward(self, tokens):
            return (loss(self.head(self.table(tokens).tanh()), tokens.roll(1)),)

    expected, *_ = train(on, plainly, model=Model().to(on.name))
    weights, peaks, reports = train(on, within(on, size := int(copies * LOGITS)), model=Model().to(on.name))
    torch.testing.assert_close(weights, expected)
    # The last loss has more copies than most, which nothing shows when its logits are checked.
    assert max(peaks[loss is checked_entropy and copies > 3 :]) <= size
    assert reports[0].overshoot_bytes == max(peaks[0] - size, 0) or on.tier.name != "cpu"


@on_both
@pytest.mark.parametrize("copies", [3, 4, 6.5, 7.5])
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
@pytest.mark.slow(but="6.5")
def test_no_budget_is_refused_for_a_loss_that_compares_two_results(on, copies):
    class Model(Language):
        def forward(self, tokens):
            pair = [self.head(self.table(each).tanh()) for each in (tokens, tokens.flip(0))]
            loss = sum(F.cross_entropy(each, tokens.roll(1)) for each in pair)
            for a, b in (pair, pair[::-1]):
                loss = loss + F.kl_div(a.log_softmax(-1), b.softmax(-1), reduction="batchmean")
            return (loss,)

    expected, *_ = train(on, plainly, model=Model().to(on.name))
    weights, peaks, _ = train(on, within(on, size := int(copies * LOGITS)), model=Model().to(on.name))
    torch.testing.assert_close(weights, expected)
    assert max(peaks[1:]) <= size


WRITES = {
    "a list": lambda weight: torch._foreach_mul_([weight], 2),
    "out": lambda weight: torch.add(weight, 1, out=weight),
    "a keyword": nn.init.normal_,
    "inplace": lambda weight: F.relu(weight, inplace=True),
    "new data": lambda weight: setattr(weight, "data", weight.data * 2),
}


@on_both
@pytest.mark.parametrize("write", WRITES)
def test_a_teacher_s_weights_may_change_before_its_logits_are_read(on, write):
    def losses(block):
        teacher = Language().to(on.name).requires_grad_(False)
        with block(on.level()):
            logits = teacher.head(teacher.table(torch.arange(ROWS, device=on.name)))
            is_deferred = type(logits) is not torch.Tensor
            WRITES[write](teacher.head.weight)
            return is_deferred, logits.square().mean().item()

    _, expected = losses(plainly)
    assert losses(within(on, 5 * LOGITS)) == (True, expected)


@on_cpu
def test_a_resumed_run_keeps_its_bits(on):
    size, lengths = on.level() + LOGITS, (ROWS, 700, ROWS, 600)

    def budget(*_):
        return on.budget(size, exact=False)

    expected, *_ = train(on, budget, lengths)
    train(on, budget, lengths[:2], model=(model := Language()))
    ballast = torch.ones(MiB // 4)
    assert same_bits(train(on, budget, lengths[2:], model=model)[0], expected)
    del ballast


@on_both
@pytest.mark.parametrize("exact", [None, False])
@pytest.mark.parametrize("gives_state", [False, True])
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
def test_steps_in_chunks_take_turns_with_steps_that_need_none(on, gives_state, exact):
    lengths = (*[ROWS] * 4, 8) * 4
    _, peaks, reports = train(on, within(on, LOGITS * 3 // 4, gives_state, exact=exact), lengths)
    assert max(peaks) <= LOGITS * 3 // 4
    assert [bool(report.approximations) for report in reports] == [length == ROWS for length in lengths]


@on_both
@pytest.mark.parametrize("gives_model", [False, True])
def test_without_swapping_the_weights_count_once_against_whole_logits(on, gives_model):
    model = Language().to(on.name)
    model.unused = nn.Parameter(torch.zeros(LOGITS, device=on.name))
    _, _, reports = train(on, within(on, 5 * LOGITS, gives_model, swap=False), (ROWS,) * 3, model=model)
    assert not any(report.approximations for report in reports)


@on_both
@pytest.mark.filterwarnings("ignore:.*ran in chunks")
def test_without_swapping_the_weights_leave_less_room_for_whole_logits(on):
    model = Language().to(on.name)
    model.unused = nn.Parameter(torch.zeros(LOGITS // 4, device=on.name))
    size = 2 * LOGITS + 3 * MiB  # above the weights
    _, peaks, reports = train(on, within(on, size, True, swap=False), (ROWS,) * 5, model=model)
    assert max(peaks) <= size
    assert [report.moved_bytes for report in reports[2:]] == [0] * 3


@on_both
def test_evaluation(on):
    model, tokens = Language().to(on.name), torch.arange(ROWS, device=on.name)
    with torch.no_grad():
        loss, logits = model(tokens)
        expected = loss.item(), logits.argmax(-1).tolist()
        del logits
        budget, peak = on.budget(size := on.level() + LOGITS // 2, exact=False), on.watch_peak()
        with budget:
            loss, logits = model(tokens)
            assert (loss.item(), logits.argmax(-1).tolist()) == (pytest.approx(expected[0]), expected[1])
            assert peak() <= size
            with pytest.raises(BudgetError, match=r"cumprod reads all of a tensor of 8\.00 MiB"):
                logits.cumprod(0)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 1024), nn.Linear(16, 1024), nn.Linear(1024, 16)

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@on_both
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.slow(but="None")
def test_a_wide_mlp(on, reentrant):
    def gradients(block):
        model.zero_grad()
        for _ in range(7):
            with block:
                x = batch
                for layer in model:
                    x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
                x.square().mean().backward()
        return [p.grad.numpy(force=True).copy() for p in model.parameters()]

    torch.manual_seed(0)
    model = nn.ModuleList(Gated() for _ in range(3)).to(on.name)
    batch = torch.randn(2048, 16, device=on.name, requires_grad=True)
    expected = gradients(contextlib.nullcontext())
    budget, peak = on.budget(size := on.level() + 6 * MiB, exact=False), on.watch_peak()  # one layer has 32
    torch.testing.assert_close(gradients(budget), expected)
    assert peak() <= size


@on_both
def test_a_first_step_makes_room_before_a_large_call(on):
    model = nn.Sequential(
        *(m for _ in range(12) for m in (nn.Linear(256, 256), nn.Tanh())), nn.Linear(256, 1792)
    )
    model, batch = model.to(on.name), torch.ones(1024, 256, device=on.name)
    budget, peak = on.budget(size := on.level() + 24 * MiB, exact=True), on.watch_peak()
    with budget:
        F.cross_entropy(model(batch), batch[:, 0].long()).backward()
    assert peak() <= size


@on_both
def test_a_first_step_makes_room_before_a_transposed_convolution(on):
    hidden = (m for _ in range(48) for m in (nn.Conv1d(64, 64, 1), nn.Tanh()))
    model = nn.Sequential(*hidden, nn.ConvTranspose1d(64, 64, 12, stride=12)).to(on.name)
    batch = torch.ones(8, 64, 512, device=on.name)
    budget, peak = on.budget(size := on.level() + 56 * MiB), on.watch_peak()
    with budget:
        model(batch)
        assert peak() <= size


@pytest.mark.parametrize(
    ("name", "shapes", "args", "kwargs"),
    [
        ("conv2d", [(2, 4, 16, 16), (6, 4, 1, 1)], (None, 2), {}),
        ("conv2d", [(4, 16, 16), (6, 2, 1, 1)], (), {"stride": (2, 1), "groups": 2}),
        ("conv3d", [(2, 4, 8, 8, 8), (6, 4, 1, 1, 1)], (), {"stride": [2]}),
        ("conv_transpose1d", [(2, 4, 16), (4, 3, 4)], (), {"stride": 4}),
        ("conv_transpose2d", [(2, 4, 8, 8), (4, 3, 2, 2)], (None, (2, 2), 0, 0, 2), {}),
    ],
)
def test_the_size_of_a_convolution_s_result_is_foreseen(name, shapes, args, kwargs):
    args = *map(torch.ones, shapes), *args
    copies = 3 if "transpose" in name else 2
    assert foresight.bytes_for(name, args, kwargs) == copies * getattr(F, name)(*args, **kwargs).nbytes


@pytest.mark.parametrize(
    "tier", [pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.emulator])], indirect=True
)
def test_chunks_do_not_wait_for_the_gpu(on):
    model, tokens = Language().to(on.name), torch.arange(ROWS, device=on.name)
    budget = on.budget(on.level() + LOGITS, exact=False)
    waits = []
    for _ in range(12):
        emulated.journal()
        with budget:
            model(tokens)[0].backward()
        waits.append(sum(line.startswith("wait") for line in emulated.journal()))
    # A few steps wait, to read the times that a plan is made from.
    assert max(waits) > 0 == waits[-1], str(waits)
    assert budget.report().approximations


def on_two_ranks(rank, size, way):
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    def gradients(make_block):
        model = Language()
        if way.startswith("DDP"):
            wrapped = DistributedDataParallel(model, find_unused_parameters=way != "DDP")
        else:
            if way != "FSDP2":
                fully_shard(model.head)
            wrapped = fully_shard(model)
        block = make_block()
        for step in range(3):
            with block:
                loss, logits = wrapped(tokens := torch.arange(ROWS) + rank + step)
                (loss + logits.log_softmax(-1).gather(-1, tokens[:, None]).mean()).backward()
        return [full(p.grad) for p in model.parameters()], block

    stepkit.use_virtual_memory()
    expected, _ = gradients(contextlib.nullcontext)
    found, budget = gradients(lambda: MemoryBudget(level() + LOGITS * 3 // 2, exact=False))
    torch.testing.assert_close(found, expected)
    assert budget.report().approximations


@pytest.mark.subprocess
@pytest.mark.slow
def test_ddp_and_fsdp2():
    with contextlib.closing(ranks.Processes(2)) as processes:
        for way in ("DDP", "DDP that looks for unused parameters", "FSDP2", "FSDP2 with the head as a unit"):
            processes.run(on_two_ranks, way)


@on_both
@pytest.mark.parametrize("second_derivative", [False, True])
@pytest.mark.parametrize("through_data", [False, True])
def test_a_bias_may_change_between_forward_and_backward(on, through_data, second_derivative):
    def gradients(budget_for):
        torch.manual_seed(0)
        head, hidden = nn.Linear(16, 8000).to(on.name), torch.randn(512, 16, device=on.name)
        tokens = torch.randint(8000, (512,), device=on.name)
        with budget_for(head) as budget:
            loss = F.cross_entropy(head(hidden), tokens, reduction="none").mean()
            with torch.no_grad():
                (head.bias.data if through_data else head.bias)[:4000].add_(1)
            if second_derivative:
                loss = torch.autograd.grad(loss, head.bias, create_graph=True)[0].square().sum()
            loss.backward()
        return [head.weight.grad.clone(), head.bias.grad.clone()], budget

    size = (28 if second_derivative else 12) * MiB
    ours, budget = gradients(lambda head: on.budget(on.level() + size, exact=False))
    assert budget.report().approximations
    for own, expected in zip(ours, gradients(lambda head: contextlib.nullcontext())[0], strict=True):
        assert (own - expected).norm() <= 1e-5 * expected.norm()


@on_cpu
def test_a_layer_that_is_no_longer_deferred_gets_room_under_an_earlier_step_s_plan(on):
    """The first step defers only the head, the second only the blocks' wide layers, and the third neither."""
    gc.collect()
    torch.manual_seed(0)
    size, first, last = on.level() + 27 * MiB // 2, nn.Linear(32, 128), nn.Linear(128, 32)
    blocks = [
        nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 128))
        for _ in range(6)
    ]
    head = nn.Linear(32, 3000, bias=False)
    optimizer = torch.optim.SGD(nn.ModuleList([first, *blocks, last, head]).parameters(), 0.1, 0.9)
    budget = on.budget(size, link=100)
    for _ in range(4):
        peak = on.watch_peak()
        with budget:
            x = first(torch.randn(1024, 32))
            for block in blocks:
                x = x + block(x)
            scores = head(F.normalize(last(x).view(128, 8, 32).mean(1)))
            with torch.no_grad():
                codes = (scores[:64] / 0.05).exp().t()
                codes /= codes.sum()
                codes /= codes.sum(1, keepdim=True)
            optimizer.zero_grad()
            (codes.t() * F.log_softmax(scores[64:] / 0.1, 1)).sum().backward()
            optimizer.step()
            del x, scores, codes
        assert peak() <= size


@on_cpu
def test_a_length_that_was_deferred_long_ago_gets_room(on):
    """Its plan is from the first step, which made the logits later, and the rest is too large to stay."""

    class Deep(Language):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(*(nn.Tanh() for _ in range(320)))

        def forward(self, tokens):
            return (F.cross_entropy(self.head(self.body(self.table(tokens))), tokens),)

    lengths, size = (ROWS, 16, 16, 16, ROWS), 3 * LOGITS + 3 * MiB
    _, peaks, reports = train(on, within(on, size), lengths, model=Deep())
    assert max(peaks) <= size
    assert not any(report.approximations for report in reports)

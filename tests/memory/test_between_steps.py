"""Under `stepkit run`, what a script makes between its steps neither stops them nor fills the system."""

import re

import pytest
from script_runs import as_plain, python, write

pytestmark = pytest.mark.subprocess

TRAINING = """
    import contextlib, copy

    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(512, 512), nn.Tanh())))  # 16 MiB
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch=torch.ones(32, 512)):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    def spill_files():
        for descriptor in range(3, 256):
            with contextlib.suppress(OSError):
                if (file := os.fstat(descriptor)).st_nlink == 0 and file.st_size:
                    yield 512 * file.st_blocks
"""


def test_a_copy_of_the_best_weights_leaves_room_for_the_next_step(tmp_path):
    epochs = """
    for _ in range(6):
        step(), step()
        best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    show(model)
    """
    write(tmp_path, TRAINING + epochs)
    as_plain(tmp_path, "12MiB", "train.py")


def test_parametrizations_may_be_removed_after_the_training(tmp_path):
    export = """
    for layer in model[::2]:
        nn.utils.parametrizations.weight_norm(layer)
    optimizer = torch.optim.AdamW(model.parameters())
    step(), step()
    for layer in model[::2]:
        nn.utils.parametrize.remove_parametrizations(layer, "weight")
    show(model)
    """
    write(tmp_path, TRAINING + export)
    as_plain(tmp_path, "12MiB", "train.py")


def test_an_epoch_may_end_after_a_backward_pass_with_no_update(tmp_path):
    epochs = """
    for _ in range(2):
        step()
        model(torch.ones(32, 512)).sum().backward()
        best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    show(model)
    """
    write(tmp_path, TRAINING + epochs)
    as_plain(tmp_path, "12MiB", "train.py")


def test_an_optimizer_s_state_may_be_loaded_after_an_evaluation(tmp_path):
    rollback = """
    step()
    torch.save(optimizer.state_dict(), "best.pt")
    with torch.no_grad():
        model(torch.ones(512))
    optimizer.load_state_dict(torch.load("best.pt"))
    step(), step()
    show(model)
    """
    write(tmp_path, TRAINING + rollback)
    as_plain(tmp_path, "12MiB", "train.py")


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_batches_may_be_views_of_a_data_set_that_is_larger_than_the_budget(tmp_path, needs_gradient):
    epoch = f"""
    for batch in torch.randn(16384, 512).split(32)[:6]:
        step(batch.requires_grad_({needs_gradient}))
    show(model)
    """
    write(tmp_path, TRAINING + epoch)
    as_plain(tmp_path, "12MiB", "train.py")


def test_a_data_set_of_many_tensors_takes_few_mappings(tmp_path):
    """A process may have about 65,000, and then even malloc fails."""
    loading = """
    data = [torch.full((128, 128), float(number)) for number in range(2000)]
    print("mappings", len(open("/proc/self/maps").readlines()))
    step()
    assert all((each == number).all() for number, each in enumerate(data))
    show(model)
    """
    write(tmp_path, TRAINING + loading)
    assert int(re.search(r"mappings (\d+)", as_plain(tmp_path, "12MiB", "train.py").stdout)[1]) < 1500


def test_dropping_every_other_tensor_of_a_data_set_takes_few_mappings_and_frees_the_disk(tmp_path):
    loading = """
    def mappings():
        return len(open("/proc/self/maps").readlines())

    data, before = [torch.empty(128, 128) for _ in range(8000)], mappings()
    for number in range(0, 8000, 50):
        data[number].fill_(number)
    del data[1::2]
    on_disk = sum(spill_files())
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    step()
    assert all((data[number // 2] == number).all() for number in range(0, 8000, 50))
    more = mappings() - before
    del data
    print("mappings", more, mappings() - before, "MiB", on_disk >> 20)
    show(model)
    """
    write(tmp_path, TRAINING + loading)
    shown = re.search(r"mappings (\S+) (\S+) MiB (\d+)", as_plain(tmp_path, "12MiB", "train.py").stdout)
    with_holes, without_data, on_disk = map(int, shown.groups())
    assert (with_holes < 2500, without_data < 500, on_disk < 300) == (True, True, True), shown[0]


def test_writes_after_a_fork_take_no_ordinary_memory_and_the_child_keeps_its_own(tmp_path):
    filling = """
    def anonymous_mib():
        return int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) >> 10

    step()
    replay_buffer, (go, tell) = torch.ones(32 << 20), os.pipe()  # 128 MiB
    if not (child := os.fork()):
        os.read(go, 1)
        os._exit(int(replay_buffer[:: 1 << 20].sum()))
    step()
    before = anonymous_mib()
    replay_buffer += 1
    print("grew by", anonymous_mib() - before)
    os.write(tell, b"!")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 32
    assert replay_buffer.min() == replay_buffer.max() == 2
    show(model)
    """
    write(tmp_path, TRAINING + filling)
    assert int(re.search(r"grew by (\S+)", as_plain(tmp_path, "12MiB", "train.py").stdout)[1]) < 32


def test_another_thread_loses_no_write_to_a_tensor_that_moves_after_a_fork(tmp_path):
    counting = """
    import threading, time

    step()
    counts, calls, done = torch.zeros(4 << 20), [], threading.Event()

    def count():
        while not done.is_set():
            calls.append(counts.add_(1) is counts)

    (thread := threading.Thread(target=count)).start()
    for _ in range(4):
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        step(), time.sleep(0.3)
    done.set(), thread.join()
    assert counts.min() == counts.max() == len(calls)
    show(model)
    """
    write(tmp_path, TRAINING + counting)
    as_plain(tmp_path, "12MiB", "train.py")


def test_no_tensor_moves_after_a_fork_while_a_thread_sleeps_in_a_read_into_it(tmp_path):
    reading = """
    import threading, time

    def is_private(tensor):
        for line in open("/proc/self/maps"):
            first, end = (int(address, 16) for address in line.split()[0].split("-"))
            if first <= tensor.data_ptr() < end:
                return line.split()[1].endswith("p")

    step()
    frames, (source, sink) = torch.zeros(16 << 20, dtype=torch.uint8), os.pipe()
    (thread := threading.Thread(target=lambda: os.readv(source, [frames.numpy()[:1]]))).start()
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    step()
    was_private = is_private(frames)
    os.write(sink, b"!"), thread.join(), time.sleep(0.1)
    step()
    print("private", was_private, is_private(frames), chr(frames[0]))
    show(model)
    """
    write(tmp_path, TRAINING + reading)
    assert "private True False !" in as_plain(tmp_path, "12MiB", "train.py").stdout


def test_what_died_after_a_fork_leaves_the_disk_once_the_child_has_ended(tmp_path):
    epochs = """
    kept, sizes = [], []
    for _ in range(8):
        step()
        replaced = torch.ones(8 << 20)
        kept.append(torch.ones(1 << 20))
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        sizes.append([*spill_files()])
    assert len(sizes[-1]) == len(sizes[2]), sizes
    assert sum(sizes[-1]) - sum(sizes[2]) < 64 << 20, sizes  # of 180 MiB that were made
    show(model)
    """
    write(tmp_path, TRAINING + epochs)
    as_plain(tmp_path, "12MiB", "train.py")


@pytest.mark.parametrize("reader", ["child", "grandchild"])
def test_a_forked_process_keeps_what_the_parent_has_dropped(tmp_path, reader):
    write(
        tmp_path,
        """
    data, kept = torch.full((4 << 20,), 3.0), torch.ones(4 << 20)
    (go, tell), (hear, answer) = os.pipe(), os.pipe()
    if not (child := os.fork()):
        if sys.argv[1] == "child" or not os.fork():
            os.read(go, 1)
            os.write(answer, b"%d" % bool((data == 3).all()))
        os._exit(0)
    os.close(answer)
    if sys.argv[1] == "grandchild":
        os.waitpid(child, 0)
    del data
    later = [torch.zeros(4 << 20) for _ in range(2)]
    os.write(tell, b"!")
    print("intact", os.read(hear, 1))
    """,
    )
    done = python(tmp_path, "-m", "stepkit", "run", "--budget", "8MiB", "train.py", reader)
    assert "intact b'1'" in done.stdout, done.stdout + done.stderr

"""The launcher, the disk cache and the memory pool, when things go wrong too."""

import errno
import gc
import itertools
import os
import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from tests.cpu.processors import current_target, using_threads
from thunder_like import torch_internals
from thunder_like.executors.cpu.native import Kernel, background, compile_kernel, compiler, pool
from thunder_like.executors.cpu.native.sharing import shared_loop
from thunder_like.launch import cache

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and fork")


def adding_kernel(offset):
    """Adds the offset, an integer and a float to each task's element."""
    f = Kernel(current_target())
    values, integer, real = f.pointer("double"), f.integer(), f.real()
    with f.loop(f.first, f.last) as task:
        total = f.load(values + task) + f.cast("sitofp", integer, "double") + real + offset
        f.store(values + task, total)
    return f


def check_kernel(offset, tasks=1000, **options):
    values = torch.arange(tasks, dtype=torch.float64)
    compile_kernel(adding_kernel(offset), **options)(tasks, values, -3, 0.5)
    assert torch.equal(values, torch.arange(tasks, dtype=torch.float64) + offset - 2.5)


def run_python(code, count=1, **variables):
    environment = {**os.environ, **variables}
    started = [
        subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(count)
    ]
    assert [process.wait(600) for process in started] == [0] * count


@pytest.mark.parametrize("tasks", [0, 1, 5, 1001])
@pytest.mark.parametrize("options", [{}, {"grain": 7}, {"grain": 7, "dynamic": True}], ids=str)
def test_every_task_runs_once(tasks, options):
    check_kernel(0, tasks, **options)


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_of_torchs_threads_takes_a_share(threads):
    kernel = Kernel(current_target())
    numbers = kernel.pointer("i64")
    with kernel.loop(kernel.first, kernel.last) as task:
        kernel.store(numbers + task, kernel.thread)
    found = torch.full((threads,), -1)
    with using_threads(threads):
        compile_kernel(kernel)(threads, found)
    assert found.tolist() == [*range(threads)]


def test_other_python_threads_run_during_a_single_task():
    """The kernel says that it has begun, and then waits some seconds at most for an answer."""
    kernel = Kernel(current_target())
    words = kernel.pointer("i64")
    kernel.emit(f"store volatile i64 1, {words}")
    with kernel.loop(0, 1 << 34):
        answer = kernel.instruction(f"load volatile i64, {words + 1}", "i64")
        with kernel.when(answer.differs(0)):
            kernel.store(words + 2, answer)
            kernel.finish(kernel.constant(0))
    shared = torch.zeros(3, dtype=torch.int64)

    def answer_it():
        while not shared[0]:
            pass
        shared[1] = 7

    launch, thread = compile_kernel(kernel), threading.Thread(target=answer_it, daemon=True)
    thread.start()
    launch(1, shared)
    thread.join()
    assert shared[2] == 7


def test_an_argument_of_the_wrong_type_raises():
    launch = compile_kernel(adding_kernel(0))
    with pytest.raises(TypeError):
        launch(1, torch.zeros(1, dtype=torch.float64), "three", 0.5)
    with pytest.raises(OverflowError):
        launch(1, torch.zeros(1, dtype=torch.float64), 2**70, 0.5)


def test_threads_can_launch_and_allocate_at_once():
    launch, sums = compile_kernel(adding_kernel(0)), {}

    def work(number):
        for _ in range(20):
            values = pool.empty((50_000 + number,), torch.float64).zero_()
            launch(len(values), values, number, 0.0)
            sums.setdefault(number, set()).add(values.mean().item())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {number: {number} for number in range(4)}


def test_an_interrupted_link_can_be_done_again(monkeypatch):
    def interrupted(*arguments, link=compiler._link):
        linked.append(link(*arguments))
        raise KeyboardInterrupt

    check_kernel(0)
    linked = []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(compiler, "_link", interrupted)
        check_kernel(12345)
    check_kernel(12345)


def test_a_kernel_compiles_while_python_goes_on(folder, monkeypatch):
    def held_back(*job, usual=compiler.compile_object):
        threads.append(threading.current_thread())
        begun.set()
        assert allowed.wait(60)
        return usual(*job)

    threads, begun, allowed = [], threading.Event(), threading.Event()
    background.finish()
    for thread in threading.enumerate():
        if thread.name == "thunder_like":
            thread.join()
    interval, values = sys.getswitchinterval(), torch.zeros(1, dtype=torch.float64)
    monkeypatch.setattr(compiler, "compile_object", held_back)
    launch = compile_kernel(adding_kernel(777))
    assert begun.wait(60)
    allowed.set()
    launch(1, values, 0, 0.0)
    (thread,) = threads
    thread.join()
    assert values.item() == 777 and sys.getswitchinterval() == interval


def test_a_kernel_compiles_without_a_second_thread(folder, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    check_kernel(778)


def test_a_kernel_that_llvm_refuses_raises_at_each_launch():
    kernel = Kernel(current_target())
    kernel.emit("nonsense")
    launch = compile_kernel(kernel)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="LLVM IR parsing error"):
            launch(1)


def test_a_launcher_keeps_its_code_loaded():
    launch, values = compile_kernel(adding_kernel(54321)), torch.zeros(1, dtype=torch.float64)
    check_kernel(54321)
    gc.collect()
    launch(1, values, 0, 0.0)
    assert values.item() == 54321


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's dynamic linker")
def test_a_preloaded_openmp_is_the_one_that_runs_kernels(tmp_path):
    """A renamed copy of GNU's stands for Intel's, which has the same entry points."""
    maps = Path("/proc/self/maps").read_text()
    if not (found := re.search(r"/\S*/libgomp\S*", maps)):
        pytest.skip("this torch does not use GNU's OpenMP")
    other = tmp_path / "libother.so"
    other.write_bytes(re.sub(rb"libgomp(?=[-.]\S)", b"libgomq", Path(found[0]).read_bytes()))
    run_python(
        """if True:
        import ctypes, os, torch
        from tests.cpu.test_native import check_kernel
        torch.set_num_threads(3)
        torch.ones(1 << 20).sin()
        threads = len(os.listdir("/proc/self/task"))
        check_kernel(0)
        assert len(os.listdir("/proc/self/task")) == threads
        """,
        LD_PRELOAD=str(other),
    )


# The disk cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    check_kernel(0)  # so that the launcher is not among the entries
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))
    return cache.folder()


@pytest.fixture
def compilations(monkeypatch):
    """Counts LLVM's jobs. No kernel stays loaded, so each load acts like that of a new process."""
    jobs, compile_object = [], compiler.compile_object
    monkeypatch.setattr(compiler, "compile_object", lambda *a: jobs.append(a) or compile_object(*a))
    return jobs


def test_a_cached_kernel_is_not_compiled_again(folder, compilations):
    for offset in (1, 1, 2):
        check_kernel(offset)
    assert len(compilations) == len(list(folder.iterdir())) == 2


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:200] + b"\xcc" + data[201:]],
    ids=["emptied", "cut short", "changed"],
)
def test_a_corrupt_entry_is_replaced(folder, compilations, damage):
    check_kernel(1)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check_kernel(1)
    check_kernel(1)
    assert len(compilations) == 2


def test_an_entry_under_another_name_is_not_used(folder, compilations):
    check_kernel(1)
    check_kernel(2)
    first, second = folder.iterdir()
    first.write_bytes(second.read_bytes())
    check_kernel(1)
    check_kernel(2)
    assert len(compilations) == 3


@pytest.mark.parametrize(
    ("module", "function", "code"),
    [(os, "replace", errno.ENOSPC), (cache.tempfile, "mkstemp", errno.EROFS)],
    ids=["full", "read-only"],
)
def test_a_failed_write_leaves_nothing(folder, compilations, monkeypatch, module, function, code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, function, fail)
    check_kernel(1)
    assert not list(folder.iterdir())


def test_a_file_in_place_of_the_folder(folder, compilations):
    folder.write_text("")
    check_kernel(1)
    assert len(compilations) == 1


@posix_only
def test_a_folder_that_others_can_write_to_is_not_used(folder, compilations):
    check_kernel(1)
    assert folder.stat().st_mode & 0o077 == 0
    folder.chmod(0o777)
    check_kernel(1)
    check_kernel(2)
    assert (len(compilations), len(list(folder.iterdir()))) == (3, 1)


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "SIZE_LIMIT", 2500)
    monkeypatch.setattr(cache, "_WRITES_BETWEEN_TRIMS", 1)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(folder / key, (age, age))
    assert cache.read("a") == bytes(1000)
    cache.write("d", bytes(1000))
    assert {entry.name for entry in folder.iterdir()} == {"a", "c", "d"}


def test_two_processes_share_a_folder(tmp_path):
    code = "from tests.cpu.test_native import check_kernel\nfor n in range(30): check_kernel(n)"
    run_python(code, count=2, THUNDER_LIKE_CACHE_DIR=str(tmp_path))
    assert len(list((tmp_path / cache.FORMAT).iterdir())) == 31  # with the launcher


@posix_only
def test_a_forked_child_compiles_launches_and_allocates():
    run_python(
        """if True:
        import os, signal, torch
        from tests.cpu.test_native import adding_kernel, compile_kernel, pool

        def work(offset):
            values = pool.empty((100_000,), torch.float64)
            values.numpy()[:] = 0
            compile_kernel(adding_kernel(offset))(len(values), values, 0, 0.0)
            assert (values.numpy() == offset).all()
            return values

        kept = work(1)
        if os.fork() == 0:
            signal.alarm(300)
            del kept
            work(2)
            os._exit(0)
        assert os.wait()[1] == 0 and (kept.numpy() == 1).all()
        """
    )


# The pool


@posix_only
def test_a_block_is_reused_only_when_no_tensor_shows_it():
    size = pool.SMALLEST_POOLED_BYTES
    first = pool.empty((size,), torch.uint8).fill_(1)
    address, view = first.data_ptr(), first[5:]
    del first
    second = pool.empty((size,), torch.uint8).fill_(2)
    assert second.data_ptr() != address
    assert (view == 1).all()
    del view
    assert pool.empty((size,), torch.uint8).data_ptr() == address


def test_a_pooled_tensor_is_an_ordinary_one(tmp_path):
    x = pool.empty((300, 400), torch.float32).normal_()
    expected = x.clone()
    assert x.data_ptr() % 64 == 0
    torch.save(x, tmp_path / "x.pt")
    assert torch.equal(torch.load(tmp_path / "x.pt"), expected)
    assert torch.equal(x.resize_(900, 400)[:300], expected)
    y = pool.empty((300, 400), torch.float32).copy_(expected)
    assert torch.equal(y.share_memory_(), expected)


@pytest.fixture
def small_arena(monkeypatch):
    arena = pool._Arena(64 << 20, torch_internals.storage_words())
    monkeypatch.setattr(pool, "_arena", lambda: arena)
    pool.empty((1 << 18,), torch.uint8)
    (base,) = arena._ranges
    return range(base, base + (64 << 20))


@posix_only
def test_blocks_of_varying_sizes_never_overlap_and_leave_no_fragments(small_arena):
    chance, live = random.Random(0), [None] * 12
    for _ in range(3000):
        size = chance.choice([1 << 18, 1 << 20, chance.randrange(1 << 18, 1 << 22)])
        live[chance.randrange(12)] = pool.empty((size,), torch.uint8)
        spans = sorted((x.data_ptr(), x.data_ptr() + len(x)) for x in live if x is not None)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))
        assert spans[0][0] in small_arena and spans[-1][1] in small_arena
    live.clear()
    assert pool.empty((63 << 20,), torch.uint8).data_ptr() in small_arena


@posix_only
def test_what_does_not_fit_comes_from_torch(small_arena):
    first, second = (pool.empty((40 << 20,), torch.uint8) for _ in range(2))
    assert first.data_ptr() in small_arena
    assert second.data_ptr() not in small_arena


@pytest.fixture
def arena(monkeypatch):
    """An empty one, which grows in small ranges."""
    monkeypatch.setattr(pool, "_SMALLEST_RANGE", 8 << 20)
    arena = pool._Arena(1 << 30, torch_internals.storage_words())
    monkeypatch.setattr(pool, "_arena", lambda: arena)
    return arena


@posix_only
def test_addresses_are_reserved_as_they_are_needed(arena):
    live = [pool.empty((3 << 20,), torch.uint8).fill_(n) for n in range(12)]
    assert [len(memory) >> 20 for memory in arena._ranges.values()] == [8, 16, 32]
    del live[::2]
    for _ in range(2):
        arena.review()
    assert [x.unique().item() for x in live] == [*range(1, 12, 2)]


@posix_only
@pytest.mark.parametrize("count", [3, 10])
def test_a_second_step_uses_the_memory_that_the_first_one_touched(arena, count):
    def step():
        live = [pool.empty((3 << 20,), torch.uint8) for _ in range(count)]
        return {x.data_ptr() for x in live}

    assert step() == step() == step()


@posix_only
def test_reviews_spare_what_was_used_between_them(small_arena):
    arena = pool._arena()
    pool.empty((8 << 20,), torch.uint8).fill_(1)
    arena.review()
    pool.empty((4 << 20,), torch.uint8)
    arena.review()
    values = pool.empty((8 << 20,), torch.uint8)
    assert (values[: 4 << 20] == 1).all() and not values[5 << 20 :].any()


@posix_only
def test_reviews_go_on_without_calls(monkeypatch):
    arena, reviewed = pool._Arena(64 << 20, torch_internals.storage_words()), threading.Event()
    monkeypatch.setattr(pool, "_arena", lambda: arena)
    monkeypatch.setattr(pool, "_IDLE_SECONDS", 0.01)
    monkeypatch.setattr(arena, "review", reviewed.set)
    pool.empty((1 << 18,), torch.uint8)
    assert reviewed.wait(60)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
@pytest.mark.parametrize("is_asked", [True, False], ids=["asked", "idle"])
def test_only_free_memory_goes_back_to_the_system(is_asked):
    def resident_bytes():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    kept = pool.empty((1 << 20,), torch.uint8).fill_(7)
    pool.empty((64 << 20,), torch.uint8).fill_(1)
    before = resident_bytes()
    if is_asked:
        pool.release_memory()
    for _ in range(0 if is_asked else 2):  # the first period saw it used
        with pool._lock:
            pool._arena().review()
    assert resident_bytes() < before - (48 << 20)
    assert (kept == 7).all()


def test_a_kernel_without_working_memory_raises_a_memory_error():
    kernel = Kernel(current_target())
    kernel.store(kernel.pointer("ptr"), kernel.local("float", 1 << 50))
    with pytest.raises(MemoryError):
        compile_kernel(kernel)(1, torch.zeros(1, dtype=torch.int64))


def test_recordings_may_end_in_any_order(monkeypatch, tmp_path):
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))
    first = cache.recording()
    earlier = first.__enter__()
    with cache.recording() as later:
        first.__exit__(None, None, None)
        cache.write("key", b"value")
    assert (earlier, later) == ({}, {"key": b"value"})


def counting_kernel(is_first_late):
    """It counts the runs of each task, and notes the thread. Thread 0 may wait for all others."""
    kernel = Kernel(current_target())
    runs, threads, workers, count = (
        *map(kernel.pointer, ["i64"] * 2),
        kernel.integer(),
        kernel.integer(),
    )
    if is_first_late:
        with kernel.when(kernel.thread.equals(0)), kernel.repeat() as leave_if:
            last = kernel.instruction(f"load atomic i64, {runs} acquire, align 8", "i64")
            leave_if(last > 0)
    with shared_loop(kernel, workers, count) as task:
        kernel.store(threads + task, kernel.thread)
        kernel.instruction(f"atomicrmw add {runs + task}, i64 1 release", "i64")
    return compile_kernel(kernel)


@pytest.mark.parametrize("threads, workers", [(1, 1), (1, 5), (2, 2), (3, 2), (3, 7), (8, 8)])
def test_a_shared_loop_does_each_task_once(threads, workers):
    launch = counting_kernel(is_first_late=False)
    for count in (0, 1, 6, 64, 65, 1000, 4099):
        runs, found = torch.zeros(2, count + 1, dtype=torch.int64)
        with using_threads(threads):
            launch(workers, runs, found, workers, count)
        assert runs.tolist() == [1] * count + [0]


def test_a_late_thread_finds_its_share_done():
    runs, found = torch.zeros(2, 100, dtype=torch.int64)
    with using_threads(2):
        counting_kernel(is_first_late=True)(2, runs, found, 2, 100)
    assert runs.tolist() == found.tolist() == [1] * 100

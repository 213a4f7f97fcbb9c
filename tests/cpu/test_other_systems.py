"""Processes in which kernels cannot link or have no threads, and code for other systems."""

import os
import re
import warnings

import pytest
import torch
from llvmlite import binding

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, gradients, small_network
from tests.cpu.processors import AVX2, NEON, assembly, using_threads
from thunder_like import torch_internals
from thunder_like.executors.cpu.native import Kernel, compiler, launch, openmp, proof, sequencing
from thunder_like.executors.cpu.native.target import host_target


@pytest.fixture
def unproven():
    """As in a process that has launched nothing."""
    remembered = (
        proof._works, proof._warn_of_one_thread, openmp.functions, launch._launcher,
        sequencing._sequence_kernel,
    )  # fmt: skip
    for function in remembered:
        function.cache_clear()
    yield
    for function in remembered:
        function.cache_clear()


def warnings_and_executors(**options):
    def scenario(jit):
        model, loss = small_network(), jit(lambda y: (y.sin() * 1.375).exp().sum())
        jitted = jit(model)
        for _ in range(2):
            loss(jitted(torch.randn(50_000, 3))).div(50_000).backward()
        return gradients(model)

    with warnings.catch_warnings(record=True, action="always") as caught:
        functions = assert_like_eager(scenario, fullgraph=True, **options)
    executors = {line.executor for function in functions for line in compiled_lines(function)}
    return [str(warning.message) for warning in caught], executors


def refusing(image, name, imports, link=compiler._link):
    return link(image, "absent", imports)


def misplacing(image, name, imports, link=compiler._link):
    """As RuntimeDyld does with data in COFF's small code model."""
    return link(image, name, {key: address + 64 for key, address in imports.items()})


@pytest.mark.parametrize("executors", [None, ["cpu"]])
@pytest.mark.parametrize(("link", "cause"), [(refusing, "absent"), (misplacing, "wrong addresses")])
def test_a_broken_linker_gives_one_warning(unproven, lenient, monkeypatch, link, cause, executors):
    monkeypatch.setattr(compiler, "_link", link)
    monkeypatch.setattr(compiler, "_loaded", {})
    (warning,), ran = warnings_and_executors(executors=executors)
    assert "kernels cannot run" in warning and cause in warning and ran == {"torch"}


def test_a_broken_linker_is_an_error_in_strict_mode(unproven, monkeypatch):
    monkeypatch.setattr(compiler, "_link", refusing)
    monkeypatch.setattr(compiler, "_loaded", {})
    with pytest.raises(RuntimeError, match="absent"):
        thunder_like.jit(torch.sin)(torch.ones(3))


@pytest.mark.parametrize("threads", [1, 3])
def test_a_missing_openmp_gives_one_warning_if_torch_has_threads(unproven, monkeypatch, threads):
    monkeypatch.setattr(openmp, "torch_symbol", lambda name: 0)
    with using_threads(threads):
        caught, ran = warnings_and_executors()
    assert ["one thread where torch has 3" in x for x in caught] == [True] * (threads > 1)
    assert "cpu" in ran


def test_a_forked_process_says_that_it_has_one_thread(unproven, monkeypatch):
    monkeypatch.setattr(launch._has_threads, "value", 0)
    with using_threads(2):
        (warning,), ran = warnings_and_executors()
    assert "was forked" in warning and "cpu" in ran


def test_a_working_process_gives_no_warning(unproven):
    caught, ran = warnings_and_executors()
    assert not caught and "cpu" in ran


def test_threads_that_outnumber_the_cores_give_way_at_once(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    cores, words = openmp.core_count(), sequencing._shared_words.__wrapped__
    assert 1 <= cores <= os.cpu_count()
    assert words(cores + 1)[sequencing._PATIENCE] == 0 < words(cores)[sequencing._PATIENCE]


def target_of(monkeypatch, triple, cpu, features):
    monkeypatch.setattr(binding, "get_process_triple", lambda: triple)
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: dict.fromkeys(features, True))
    return host_target.__wrapped__()


@pytest.mark.parametrize("has_it", [False, True])
def test_gravitons_bfloat16_unit_is_found_through_torch(monkeypatch, has_it):
    monkeypatch.setattr(torch_internals, "arm_has_bfloat16", lambda: has_it)
    target = target_of(monkeypatch, NEON.triple, "neoverse-v1", ["neon"])
    assert ("bf16" in target.features) == has_it


@pytest.mark.parametrize("features", [["neon"], ["neon", "sve"]], ids=str)
def test_scalable_vectors_are_used_only_if_the_system_reports_them(monkeypatch, features):
    kernel = Kernel(target_of(monkeypatch, NEON.triple, "neoverse-v2", features))
    values = kernel.pointer("i64")
    kernel.store(values, kernel.load(values, 2) * kernel.load(values + 2, 2))
    assert bool(re.search(r"\bz\d+\.d", assembly(str(kernel), kernel.target))) == (
        "sve" in features
    )


def test_code_for_windows_reaches_every_address(monkeypatch):
    kernel = Kernel(target_of(monkeypatch, "x86_64-pc-windows-msvc", AVX2.cpu, AVX2.features))
    values = kernel.pointer("double")
    kernel.store(values, kernel.call("log2", "double", kernel.load(values)) * 1.1)
    assert compiler.compile_object(str(kernel), kernel.target).startswith(b"\x7fELF")
    code = assembly(str(kernel), kernel.target)
    assert "%rip" not in code and "movabsq\t$log2" in code

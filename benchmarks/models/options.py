"""The command line, and the jobs that it asks for."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import thunder_like
from benchmarks.arguments import output_folder, pattern, positive
from benchmarks.models import suites
from benchmarks.models.jobs import Job
from benchmarks.models.settings import (
    BACKENDS,
    DEFAULT_PATH,
    PRECISIONS,
    SUITES,
    SettingsError,
    SettingsFile,
)


def _shard(text: str) -> slice:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/4")
    return slice(int(match[1]) - 1, None, int(match[2]))


def _absolute(text: str) -> Path:
    return Path(text).absolute()  # TorchBench's children change directory


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.models", description="Check or time suites of models."
    )
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--accuracy", action="store_true", help="compare with float64")
    add("--performance", action="store_true", help="time against eager")
    add("--log-operator-inputs", type=output_folder, metavar="FOLDER", help="record eager's calls")
    add("--list", action="store_true", help="print the models that are selected")

    add = parser.add_argument_group("which models").add_argument
    add("--suite", nargs="+", choices=SUITES, help="default: all that are available")
    add("--torchbench", type=_absolute, metavar="CHECKOUT", help="where TorchBench is installed")
    add("--all", action="store_true", help="every model of a library, listed in the file or not")
    add("--filter", nargs="+", type=pattern, metavar="REGEX", help="keep these, as suite/model")
    add("--exclude", nargs="+", type=pattern, metavar="REGEX", default=[], help="drop these")
    add("--shard", type=_shard, metavar="I/N", default=slice(None), help="every Nth, from the Ith")
    add("--settings", type=Path, default=DEFAULT_PATH, metavar="YAML", help="default: suites.yaml")

    add = parser.add_argument_group("how they run").add_argument
    add("--training", action="store_true", help="forward and backward")
    add("--inference", action="store_true", help="the default; give both for both")
    add("--backend", nargs="+", choices=BACKENDS, default=["thunder_like"])
    add("--precision", choices=PRECISIONS, default="float32", help="autocast is to bfloat16")
    add("--small", action="store_true", help="use the small sizes in the YAML file")
    add("--batch-size", type=positive, metavar="N", help="instead of that in the YAML file")
    add("--dynamic-batch", action="store_true", help="warm up on two other batch sizes")
    add("--multiprocess", nargs="?", type=positive, const=2, default=1, metavar="N", help="DDP")
    add("--executors", nargs="+", metavar="NAME", help="for jit: a name, or module:attribute")
    add("--freeze", action="store_true", help="let compilers fold weights, in inference")
    add("--threads", type=positive, metavar="N", help="of each process")
    add("--repeats", type=positive, default=10, metavar="N", help="timed steps (default: 10)")
    add("--warm-cache", action="store_true", help="time compilation with the usual disk caches")
    add("--time-limit", type=positive, default=900, metavar="SECONDS", help="default: 900 a model")

    add = parser.add_argument_group("results").add_argument
    add(
        "--output", type=output_folder, default="results", metavar="FOLDER", help="default: results"
    )
    add("--minify", action="store_true", help="write a reproducer for each accuracy failure")
    return parser


def parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, list[Job]]:
    parser = _parser()
    options = parser.parse_args(arguments)
    options.inference |= not options.training
    try:
        _check(options)
        return options, _jobs(options)
    except SettingsError as error:
        parser.error(str(error))


def _check(options: argparse.Namespace) -> None:
    checkout = options.torchbench
    if checkout and not (checkout / "torchbenchmark" / "models").is_dir():
        raise SettingsError(f"{checkout} is not TorchBench: it has no torchbenchmark/models")
    if "torchbench" in (options.suite or ()) and not checkout:
        raise SettingsError("the suite torchbench needs --torchbench CHECKOUT")
    if "onnxruntime" in options.backend and (options.training or options.precision != "float32"):
        raise SettingsError("onnxruntime runs only inference in float32")
    if options.multiprocess > 1 and (options.inference or options.log_operator_inputs):
        raise SettingsError("--multiprocess checks or times DDP, so it takes only --training")
    if options.minify and not (options.accuracy and "thunder_like" in options.backend):
        raise SettingsError("--minify needs --accuracy and the backend thunder_like")
    try:  # only the children can import an executor that is in TorchBench's checkout
        thunder_like.jit(executors=[name for name in options.executors or () if ":" not in name])
    except (ImportError, ValueError) as error:
        raise SettingsError(f"--executors: {error}") from None


def _is_available(suite: str, checkout: Path | None) -> bool:
    if suite == "torchbench":
        return checkout is not None
    return importlib.util.find_spec(suites.LIBRARIES[suite].partition(".")[0]) is not None


def _models(options: argparse.Namespace, file: SettingsFile) -> list[tuple[str, str]]:
    found = []
    available = [suite for suite in SUITES if _is_available(suite, options.torchbench)]
    for suite in dict.fromkeys(options.suite or available):
        if suite not in available:
            raise SettingsError(f"the library of the suite {suite} is not installed")
        takes_all = options.all or suite == "torchbench"
        for name in suites.all_names(suite, options.torchbench) if takes_all else file.names(suite):
            label = f"{suite}/{name}"
            is_wanted = not options.filter or any(x.search(label) for x in options.filter)
            if is_wanted and not any(x.search(label) for x in options.exclude):
                found.append((suite, name))
    if not found:
        raise SettingsError("no model is selected; --all adds those that the YAML file leaves out")
    return found[options.shard]


def _jobs(options: argparse.Namespace) -> list[Job]:
    file = SettingsFile(options.settings)
    modes = [False] * options.inference + [True] * options.training
    backends = ["eager"] if options.log_operator_inputs else dict.fromkeys(options.backend)
    jobs = []
    for (suite, name), training, backend in itertools.product(
        _models(options, file), modes, backends
    ):
        settings = file.settings(suite, name, options.small)
        settings = dataclasses.replace(
            settings, batch_size=options.batch_size or settings.batch_size
        )
        job = Job(
            suite=suite,
            model=name,
            settings=settings,
            backend=backend,
            training=training,
            precision=options.precision,
            dynamic=options.dynamic_batch,
            processes=options.multiprocess,
            threads=options.threads,
            executors=options.executors and tuple(options.executors),
            freeze=options.freeze and not training,
            repeats=options.repeats,
            warm_cache=options.warm_cache,
            torchbench=options.torchbench,
        )
        jobs.append(job)
    return jobs

import pytest
import torch

import thunder_like

transformers = pytest.importorskip("transformers")

from tests.capture.replaying import assert_replays_as_interpreted  # noqa: E402
from tests.models.comparing import assert_one_accurate_trace  # noqa: E402
from tests.models.small_transformers import build  # noqa: E402

CORE = ["gpt2", "llama", "qwen2", "bert", "t5", "vit", "whisper"]
MORE = ["mistral", "gemma2", "opt", "bloom", "bart", "deberta-v2", "modernbert"]


@pytest.mark.parametrize("name", [*CORE, *(pytest.param(x, marks=pytest.mark.slow) for x in MORE)])
def test_training_is_one_trace(name):
    model, kwargs = build(name)
    assert_one_accurate_trace(model.train(), (), kwargs)


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in CORE + MORE if x != "llama")],
)
def test_layers_are_replayed_in_training(name):
    def scenario(jit):
        model, kwargs = build(name, layers=10 if name in ("gemma2", "modernbert") else 5)
        jitted = jit(model.train())
        return [jitted(**kwargs).loss for _ in range(2)]

    assert assert_replays_as_interpreted(scenario).finished


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gpt2", "t5", "mistral"))]
)
def test_layers_are_replayed_in_generation(name):
    def scenario(jit):
        model, inputs = build(name, layers=5)
        model.eval().forward = jit(model.forward)
        options = {"min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0}
        return model.generate(inputs["input_ids"][:1], **options)

    replays = assert_replays_as_interpreted(scenario)
    assert replays.finished >= 3 and not replays.diverged


def assert_generates_eagers_tokens(model, prompt, count):
    options = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    want = model.generate(**prompt, **options)
    model.forward = thunder_like.jit(model.forward, fullgraph=True)
    for _ in range(2):
        assert torch.equal(model.generate(**prompt, **options), want)
    assert thunder_like.cache_misses(model.forward) <= 4


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generation_with_a_growing_cache(name):
    model, inputs = build(name)
    prompt = {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")}
    assert_generates_eagers_tokens(model.eval(), prompt, 12)


@pytest.mark.slow
def test_generation_with_pretrained_weights():
    name = "distilbert/distilgpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert_generates_eagers_tokens(model, prompt, 50)


def test_gradient_checkpointing_is_part_of_the_trace():
    model, kwargs = build("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.config.use_cache = False
    jitted = assert_one_accurate_trace(model.train(), (), kwargs)
    assert any(line.recompute for line in thunder_like.last_traces(jitted)[0].lines)

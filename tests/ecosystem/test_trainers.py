"""Each library trains a jitted model to eager's weights, and saves what the plain model loads."""

import copy

import pytest
import torch
from torch import nn

from thunder_like import cache_hits, cache_misses, explain, jit, last_backward_traces

STEPS = 3


def assert_trained_by_compiled_code(jitted):
    report = explain(jitted)
    assert cache_hits(jitted) >= 1 and cache_hits(jitted) + cache_misses(jitted) == STEPS, report
    assert not report.breaks and not report.native_runs and report.shares["cpu"] > 0.5, report
    assert "cpu_fusion" in str(last_backward_traces(jitted)[-1])


def assert_same_weights(actual, expected, initial):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)
    moved = [(x - initial[name]).abs().max() for name, x in actual.state_dict().items()]
    assert max(moved) > 1e-3


def language_model():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def train_with_trainer(model, folder):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    tokens = torch.randint(50, (2 * STEPS, 8), generator=torch.Generator().manual_seed(0))
    # The trainer reads the model's signature to drop the column that it does not take.
    rows = [{"input_ids": row, "labels": row, "source": "random"} for row in tokens]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=STEPS,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    return folder / f"checkpoint-{STEPS}"


def test_hugging_face_trainer(tmp_path):
    eager = language_model()
    initial = copy.deepcopy(eager.state_dict())
    jitted = jit(copy.deepcopy(eager))
    checkpoint = train_with_trainer(jitted, tmp_path / "jitted")
    train_with_trainer(eager, tmp_path / "eager")
    assert_trained_by_compiled_code(jitted)
    loaded = type(eager).from_pretrained(checkpoint)
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same_weights(loaded, eager, initial)


@pytest.mark.parametrize("jit_first", [False, True])
def test_peft_lora(tmp_path, jit_first):
    peft = pytest.importorskip("peft")
    base = language_model()

    def with_lora(model):
        torch.manual_seed(0)
        options = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=64, **options))

    eager = with_lora(copy.deepcopy(base))
    initial = copy.deepcopy(eager.state_dict())
    jitted = jit(copy.deepcopy(base) if jit_first else with_lora(copy.deepcopy(base)))
    checkpoint = train_with_trainer(with_lora(jitted) if jit_first else jitted, tmp_path / "jitted")
    train_with_trainer(eager, tmp_path / "eager")
    assert_trained_by_compiled_code(jitted)
    assert_same_weights(peft.PeftModel.from_pretrained(base, checkpoint), eager, initial)


@pytest.mark.parametrize("whole", [False, True])
def test_lightning(tmp_path, whole):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))

        def forward(self, x):
            return self.layers(x)

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(module):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=1, accelerator="cpu", default_root_dir=tmp_path, **quiet
        )
        trainer.fit(module, batches)
        return trainer.checkpoint_callback.best_model_path

    samples = torch.utils.data.TensorDataset(torch.randn(4 * STEPS, 4), torch.randn(4 * STEPS, 1))
    batches = torch.utils.data.DataLoader(samples, batch_size=4)
    eager = Regression()
    initial, ours = copy.deepcopy(eager.state_dict()), copy.deepcopy(eager)
    if whole:
        jitted = ours = jit(ours)
    else:
        jitted = ours.layers = jit(ours.layers)
    loaded = Regression.load_from_checkpoint(fit(ours))
    fit(eager)
    assert_trained_by_compiled_code(jitted)
    assert_same_weights(loaded, eager, initial)

"""Files, transformers, peft, and checkpoints."""

import copy

import meshloom
import peft
import pytest
import torch
import transformers
from support import DEVICE, adamw, assert_same, by_rows, compare, decoder, mesh, on_cpu, train


def fsdp(model):
    return meshloom.distribute_module(model, mesh(x=2), "fsdp")


def test_state_dicts_and_pretrained_folders(tmp_path):
    task = decoder(tie_word_embeddings=True)
    model = train(task, DEVICE, fsdp).model
    state = on_cpu(model.state_dict())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    torch.testing.assert_close(on_cpu(fsdp(loaded.to(DEVICE)).state_dict()), state, rtol=0, atol=0)

    other = fsdp(task.model.to(DEVICE))
    other.load_state_dict(state)
    assert meshloom.get_sharding_spec(other.lm_head.weight) == "(x,_)"
    torch.testing.assert_close(copy.deepcopy(other).cpu().state_dict(), state, rtol=0, atol=0)


def test_generate():
    model = decoder().model.eval()
    prompt = torch.tensor([[5, 6, 7], [9, 8, 3]])
    expected = model.generate(prompt, max_new_tokens=5)
    meshloom.configure(host_fallback="error")
    fsdp(model.to(DEVICE))
    assert torch.equal(model.generate(prompt.to(DEVICE), max_new_tokens=5).cpu(), expected)
    sampled = model.generate(prompt.to(DEVICE), min_new_tokens=2, max_new_tokens=2, do_sample=True)
    assert sampled.shape == (2, 5) and sampled.max().item() < 53


def test_lora_trains_only_its_adapters():
    task = decoder(use_cache=False)
    task.model.gradient_checkpointing_enable()
    task.model.enable_input_require_grads()
    task.model = peft.get_peft_model(task.model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    run = compare(task, lambda model: meshloom.Pipeline(model, mesh(stage=2), num_microbatches=2))
    assert run.gradients and all("lora_" in name for name in run.gradients)


@pytest.mark.parametrize("stages", [1, 2])
def test_transformers_trainer_with_a_mesh(stages, tmp_path, monkeypatch):
    task = decoder(rows=8)
    rows = [{name: tensor[row] for name, tensor in task.batch.items()} for row in range(8)]

    def fit(model, **options):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            adam_epsilon=1e-4,
            logging_steps=1,
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **options,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return [*losses, trainer.evaluate()["eval_loss"]], on_cpu(model.state_dict())

    expected = fit(copy.deepcopy(task.model), use_cpu=True)
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", DEVICE)
    meshloom.configure(host_fallback="error")
    on = mesh(stage=stages, x=2)
    model = meshloom.distribute_module(task.model.to(DEVICE), on, "fsdp")
    found = fit(meshloom.Pipeline(model, on, num_microbatches=2) if stages > 1 else model)
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)
    assert len(meshloom.local_shards(model.lm_head.weight)) == 2


def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    task = decoder("gpt2", resid_pdrop=0.2)

    def start(on, pipelined):
        model = meshloom.distribute_module(copy.deepcopy(task.model).to(DEVICE), on, "fsdp")
        optimizer = adamw(model.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
        run = meshloom.Pipeline(model, on, num_microbatches=2) if pipelined else model
        return {"model": run, "optimizer": optimizer, "schedule": schedule}

    def step(state, on):
        batch = {name: by_rows(on)(tensor.to(DEVICE)) for name, tensor in task.batch.items()}
        loss = state["model"](**batch).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["schedule"].step()
        return loss.item()

    checkpoints = meshloom.Checkpoints(tmp_path / "run", keep_last=1)
    first_mesh, second_mesh = mesh(stage=2, x=2), mesh(x=3)
    first = start(first_mesh, pipelined=True)
    assert checkpoints.restore(**first) is None
    for done in (1, 2):
        step(first, first_mesh)
        checkpoints.save(done, **first)
    checkpoints.wait()
    expected = [step(first, first_mesh) for _ in range(3)]

    second = start(second_mesh, pipelined=False)
    assert checkpoints.restore(**second) == 2
    moment = second["optimizer"].state[second["model"].lm_head.weight]["exp_avg"]
    assert [len(shard) for shard in meshloom.local_shards(moment)] == [18, 18, 17]
    assert [step(second, second_mesh) for _ in range(3)] == pytest.approx(expected, abs=2e-5)
    with pytest.raises(meshloom.Error, match=r"no \['ema'\]"):
        checkpoints.restore(ema=second["model"])


def test_the_cpu_is_as_it_was():
    assert torch.accelerator.is_available() == torch.cuda.is_available()
    data = torch.utils.data.TensorDataset(torch.ones(4, 2))
    with pytest.warns(UserWarning, match="no accelerator"):
        (batch,) = next(iter(torch.utils.data.DataLoader(data, 2, pin_memory=True)))
    assert batch.is_cpu
    before = meshloom.metrics()
    task = decoder()
    plain = train(task, "cpu")
    assert_same(train(task, "cpu", lambda model: model.gradient_checkpointing_enable()), plain)
    assert meshloom.metrics() == before

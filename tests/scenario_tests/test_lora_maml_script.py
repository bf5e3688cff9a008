import json

import pytest
import torch
from language_models import save_tiny, sentences
from torch.nn.functional import cross_entropy

import meta
from scenarios import lora_maml


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model"), "distilbert", layers=1, width=16))


def test_the_meta_gradient_of_a_lora_factor_matches_finite_differences(folder):
    model = lora_maml.Classifier(folder).double().eval()
    maml = meta.MAML(model, cross_entropy, lr=0.3, steps=lora_maml.STEPS)
    mask = torch.ones(5, 4, dtype=torch.long).tril()
    support, query = (
        [({"input_ids": torch.randint(5, 60, (5, 4)), "attention_mask": mask}, torch.arange(5))]
        for _ in range(2)
    )
    maml.backward(support, query)
    factor = next(weight for name, weight in model.named_parameters() if "v_lin.lora_B" in name)
    direction = factor.grad / factor.grad.norm()

    def loss_after_moving(distance):
        factor.data += distance * direction
        return cross_entropy(maml.predict(support, [query[0][0]])[0], query[0][1])

    slope = (loss_after_moving(1e-5) - loss_after_moving(-2e-5)) / 2e-5
    assert slope == pytest.approx(float(factor.grad.norm()), rel=1e-4)


def test_the_script_compares_both_starts(folder, tmp_path, capsys):
    file = tmp_path / "intents.json"
    with pytest.raises(SystemExit):
        lora_maml.main([str(file)])
    assert "There is no file" in capsys.readouterr().err

    rows = [[text, str(row % 25)] for row, text in enumerate(sentences(75))]
    file.write_text(json.dumps({"train": rows}))
    lora_maml.main([str(file), "--model", folder, "--iterations", "1", "--test-tasks", "2"])
    lines = capsys.readouterr().out.splitlines()[-3:]
    before, after, gain = (float(line.split(": ")[1].split()[0]) for line in lines)
    assert gain == pytest.approx(after - before, abs=2e-3)

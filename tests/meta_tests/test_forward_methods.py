"""A bound method of a module, in place of the module."""

import copy

import pytest
import torch
from meta_tests.zoo import mlp, rows
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

from meta import functional_forward


def moved(model):
    """Other weights, and a deep copy of the model that holds them."""
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.add_(0.5 * torch.randn_like(parameter))
    return {name: p.detach().clone().requires_grad_() for name, p in twin.named_parameters()}, twin


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.calls = mlp(nn.BatchNorm1d(4)), 0

    def encode(self, x, *, scale=1.0):
        self.calls += 1
        return scale * self.net(x)

    @classmethod
    def build(cls):
        return cls()


def test_a_method_runs_on_the_substitutes_and_leaves_the_module_alone():
    model, x, buffers = Encoder(), rows(), {}
    (params, twin), before = moved(model), copy.deepcopy(model.state_dict())
    output = functional_forward(model.encode, params, x, scale=2.0, buffers=buffers)
    assert_close(output, twin.encode(x, scale=2.0))
    assert_close(buffers, dict(twin.named_buffers()))
    assert_close(model.state_dict(), before)
    assert model.calls == 0


def test_a_submodules_method_takes_the_submodules_names():
    model, x = Encoder(), rows()
    params, twin = moved(model.net)
    assert_close(functional_forward(model.net.forward, params, x), twin(x))
    with pytest.raises(KeyError, match=r"'net.0.weight'.*of the Sequential.*'0.weight'"):
        functional_forward(model.net.forward, dict(model.named_parameters()), x)


@pytest.mark.parametrize("other", [Encoder.encode, Encoder.build, [].append, lambda x: x])
def test_other_callables_are_refused(other):
    with pytest.raises(TypeError, match="or a bound method of one"):
        functional_forward(other, {}, rows())


def test_a_method_that_would_skip_the_hook_which_computes_its_weight_is_refused():
    layer, x = prune.identity(nn.Linear(4, 4, bias=False), "weight"), rows()
    with torch.no_grad():
        layer(x)  # It leaves a weight that no guard can tell from a constant.
    params = {"weight_orig": torch.eye(4)}
    with pytest.raises(TypeError, match="computes a weight in a hook"):
        functional_forward(layer.forward, params, x)
    assert_close(functional_forward(layer.__call__, params, x), x)


def language_model(name):
    transformers = pytest.importorskip("transformers")
    tokens = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    if name == "gpt2":
        config = transformers.GPT2Config(n_positions=16, n_embd=8, n_layer=1, n_head=2, **tokens)
        return transformers.GPT2LMHeadModel(config).eval()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        num_attention_heads=2, num_key_value_heads=1, **sizes, **tokens
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}], ids=str)
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_equals_that_of_a_model_which_holds_the_weights(name, options):
    model, ids = language_model(name), torch.tensor([[3, 4, 5], [0, 6, 7]])
    params, twin = moved(model)
    options = options | {"attention_mask": (ids != 0).long(), "max_new_tokens": 4}
    options |= {"return_dict_in_generate": True, "output_logits": True}

    def generated(generate, *first):
        torch.manual_seed(1)
        output = generate(*first, ids, **options)
        return output.sequences, torch.stack(output.logits)

    own = generated(model.generate)
    found = generated(functional_forward, model.generate, params)
    assert_close(found, generated(twin.generate), atol=1e-4, rtol=1e-4)
    assert not torch.equal(found[0], own[0])
    assert_close(generated(model.generate), own, atol=0, rtol=0)


def test_generate_with_only_the_lora_factors_substituted():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        language_model("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    )
    twin, ids = copy.deepcopy(model), torch.tensor([[3, 4, 5]])
    factors = {name: p for name, p in twin.named_parameters() if p.requires_grad}
    for factor in factors.values():
        nn.init.normal_(factor)
    found = functional_forward(model.generate, factors, input_ids=ids, max_new_tokens=6)
    assert torch.equal(found, twin.generate(input_ids=ids, max_new_tokens=6))
    assert not torch.equal(found, model.generate(input_ids=ids, max_new_tokens=6))


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_forward_features_has_its_first_and_second_derivatives(name):
    models = pytest.importorskip("timm.models")
    if name == "vit":
        model = models.VisionTransformer(8, 4, embed_dim=8, depth=1, num_heads=2, num_classes=0)
    else:
        model = models.ResNet(models.resnet.BasicBlock, (1,) * 4, 0, channels=(4,) * 4)
    params, twin = moved(model.double())
    x = torch.randn(6, 3, 8, 8, dtype=torch.float64, requires_grad=True)
    direction = torch.randn_like(x)

    def gradient(features, weights, **options):
        grads = torch.autograd.grad(features.sin().sum(), list(weights), **options)
        return torch.cat([grad.flatten() for grad in grads])

    def reference(step):
        return gradient(twin.forward_features(x + step * direction), twin.parameters())

    features = functional_forward(model.forward_features, params, x)
    found = gradient(features, params.values(), create_graph=True)
    assert_close(found, reference(0.0))
    (second,) = torch.autograd.grad(found.square().sum(), x)
    expected = (reference(1e-7).square().sum() - reference(-1e-7).square().sum()) / 2e-7
    assert (second * direction).sum().item() == pytest.approx(expected.item(), rel=1e-4)

"""Continuous inputs, codes, and what is passed on unchanged."""

import numpy as np
import pandas as pd
import pytest
import torch
from captum import attr
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import mlflow_xai
from tests import zoo

LENGTHS = torch.tensor([8, 8, 7, 6, 6, 5, 5, 5, 4, 3, 3, 3])
MASK = (torch.arange(8) < LENGTHS[:, None]).long()
IDS = (torch.from_numpy(zoo.normal(12, 29)).argsort()[:, :8] + 1) * MASK
X = torch.from_numpy(zoo.normal(12, 6))


def integrated(model, inputs, **options):
    return mlflow_xai.explain(model, inputs, "integrated_gradients", target=1, **options)


def at_the_embedding(model, layer, ids, *others):
    captum = attr.LayerIntegratedGradients(model, layer)
    return captum.attribute(ids, 0 * ids, target=1, additional_forward_args=others or None).sum(2).float()


def roles(results):
    return results.record["data"]["roles"]


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3, check_dtype=False)


class Net(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.run, self.layers = forward, nn.ModuleDict(layers)

    def forward(self, *inputs):
        return self.run(self.layers, *inputs)


class PooledTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(30, 4), nn.Linear(4, 3)

    def forward(self, ids, mask):
        return self.out(((self.words(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).tanh())


@pytest.mark.parametrize("exported", [False, True])
def test_a_mask_is_fixed_and_the_padding_counts_in_no_metric(exported):
    source = zoo.seeded(PooledTokens)
    model = zoo.pt2(source, IDS, MASK) if exported else source
    tokens, mask = integrated(model, (IDS, MASK))
    close(tokens, at_the_embedding(source, source.words, IDS, MASK))
    assert not mask.any()
    results = zoo.evaluate(model, (IDS, MASK))
    assert roles(results) == {"ids": "code", "mask": "fixed"}
    wider = tuple(nn.functional.pad(part, (0, 20)) for part in (IDS, MASK))
    zoo.assert_same_scores(results, zoo.evaluate(source, wider), 2e-3)


def test_token_ids_stay_while_their_vectors_move_so_the_model_can_count_them():
    def forward(net, ids):
        packed = pack_padded_sequence(net.words(ids), (ids != 0).sum(1), batch_first=True, enforce_sorted=False)
        return net.out(net.gru(packed)[1][-1])

    model = zoo.seeded(lambda: Net(forward, words=nn.Embedding(30, 4, 0), gru=nn.GRU(4, 6), out=nn.Linear(6, 3)))
    vectors = model.layers.words(IDS).detach()
    expected = attr.IntegratedGradients(
        lambda v, n: model.layers.out(model.layers.gru(pack_padded_sequence(v, n, True, False))[1][-1])
    ).attribute(vectors, target=1, additional_forward_args=LENGTHS)
    close(integrated(model, IDS), expected.sum(2))
    with pytest.raises(mlflow_xai.Skip, match="unknown token"):
        zoo.evaluate(model, IDS)
    assert zoo.evaluate(model, IDS, baseline=1).metrics["xai/completeness/integrated_gradients"] < 1e-3


@pytest.mark.parametrize("mode", ["mean", "sum", "max"])
def test_a_bag_of_embeddings_is_attributed_to_its_tokens(mode):
    model = zoo.seeded(lambda: nn.Sequential(nn.EmbeddingBag(30, 4, mode=mode), nn.Linear(4, 3)))
    vectors, pool = model[0].weight.detach(), {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}[mode]
    ids = torch.stack([torch.arange(1, 9) + shift for shift in range(12)])
    expected = attr.IntegratedGradients(lambda v: model[1](pool(v, 1))).attribute(vectors[ids], vectors[0 * ids], 1)
    close(integrated(model, ids), expected.sum(2))


@pytest.mark.parametrize("in_order", [False, True])
def test_lengths_are_fixed(in_order):
    def forward(net, x, lengths):
        return net.out(net.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=in_order))[1][0][-1])

    model = zoo.seeded(lambda: Net(forward, lstm=nn.LSTM(3, 6), out=nn.Linear(6, 3)))
    series = torch.from_numpy(zoo.normal(12, 8, 3))
    expected = (
        attr.IntegratedGradients(model).attribute(series, target=1, additional_forward_args=LENGTHS)
        if not in_order
        else None
    )
    found, lengths = integrated(model, (series, LENGTHS), baseline=0, channels_last=True)
    assert not lengths.any()
    assert not found[MASK == 0].any()
    if expected is not None:
        close(found, expected)
    results = zoo.evaluate(model, (series, LENGTHS), channels_last=True)
    assert results.metrics["xai/completeness/integrated_gradients"] < 1e-3


def test_a_graphs_edges_are_fixed():
    def forward(net, nodes, edges):
        ends = edges[..., None].expand(-1, -1, -1, 3)
        heard = torch.zeros_like(nodes).scatter_add(1, ends[:, 1], nodes.gather(1, ends[:, 0]))
        return net.out(net.mix(heard).tanh().mean(1))

    model = zoo.seeded(lambda: Net(forward, mix=nn.Linear(3, 4), out=nn.Linear(4, 3)))
    nodes, edges = torch.from_numpy(zoo.normal(12, 5, 3)), (IDS % 5).view(12, 2, 4)
    expected = attr.IntegratedGradients(model).attribute(nodes, target=1, additional_forward_args=edges)
    close(integrated(model, (nodes, edges), baseline=0)[0], expected)
    assert list(roles(zoo.evaluate(model, (nodes, edges))).values()) == ["continuous", "fixed"]


def test_a_whole_number_that_goes_into_a_layer_is_a_number_unless_fixed_says_otherwise():
    model = zoo.seeded(
        lambda: Net(lambda net, x, age: net.out(torch.cat([x, age[:, None] / 10], 1)), out=nn.Linear(7, 3))
    )
    weights = model.layers.out.weight.detach()[1]
    close(integrated(model, (X, LENGTHS), baseline=0)[1], LENGTHS / 10 * weights[6])
    numbers, ages = integrated(model, (X, LENGTHS), baseline=0, fixed=1)
    close(numbers, X * weights[:6])
    assert not ages.any()
    assert not integrated(model, (X, LENGTHS), baseline=0, fixed=[0])[0].any()
    with pytest.raises(mlflow_xai.InputError, match="Unknown input in `fixed` 'age'"):
        integrated(model, (X, LENGTHS), fixed="age")


def test_a_frozen_input_keeps_its_attribution():
    def forward(net, first, second):
        with torch.no_grad():
            frozen = net.frozen(second)
        return net.out(first) + frozen

    model = zoo.seeded(lambda: Net(forward, frozen=nn.Linear(2, 3), out=nn.Linear(4, 3)))
    found = integrated(model, (X[:, :4], X[:, 4:]), baseline=0)
    close(found[1], X[:, 4:] * model.layers.frozen.weight.detach()[1])


class ByKeyword(nn.Module):
    def forward(self, dose, age):
        return 2 * age - 3 * dose


class AsOneDict(nn.Module):
    def forward(self, batch):
        return 2 * batch["age"] - 3 * batch["dose"]


@pytest.mark.parametrize("kind", [ByKeyword, AsOneDict])
def test_a_dict_is_passed_as_the_model_takes_it(kind):
    inputs = {"age": X[:, 0], "dose": X[:, 1]}
    found = mlflow_xai.explain(kind(), inputs, "integrated_gradients", task="regression", baseline=0)
    close(found, {"age": 2 * X[:, 0], "dose": -3 * X[:, 1]})
    assert set(zoo.evaluate(kind(), inputs, task="regression").importance["feature"]) == {"age", "dose"}


@pytest.mark.parametrize("start", [2**24, 2**60])
def test_large_ids_reach_the_model_as_they_are(start):
    model = zoo.seeded(
        lambda: Net(
            lambda net, ids: net.out(net.users(ids % 29).flatten(1)), users=nn.Embedding(29, 2), out=nn.Linear(16, 3)
        )
    )
    ids = IDS + start
    results = zoo.evaluate(model, mlflow_xai.dataset(ids, model(ids).argmax(1)), baseline=0)
    assert results.metrics["model/accuracy"] == 1
    assert results.metrics["xai/faithfulness_correlation/integrated_gradients"] == pytest.approx(1, abs=1e-4)
    close(integrated(model, ids, baseline=0), at_the_embedding(model, model.layers.users, ids))


def test_a_channel_of_codes_in_a_series_gets_no_noise_and_is_attributed_at_its_embedding():
    def top(net, vectors, numbers):
        return net.out(torch.cat([vectors, numbers], 2).tanh().flatten(1))

    def forward(net, x):
        assert (x[..., 0] % 1 == 0).all() or torch.is_grad_enabled()
        return top(net, net.kinds(x[..., 0].long()), x[..., 1:])

    model = zoo.seeded(lambda: Net(forward, kinds=nn.Embedding(30, 2), out=nn.Linear(32, 3)))
    series, table = torch.cat([IDS[..., None], torch.from_numpy(zoo.normal(12, 8, 2))], 2), model.layers.kinds
    expected = attr.IntegratedGradients(lambda *parts: top(model.layers, *parts)).attribute(
        (table(IDS), series[..., 1:]), (table(0 * IDS), 0), target=1
    )
    close(integrated(model, series, baseline=0, channels_last=True)[..., 0], expected[0].sum(2).detach())
    results = zoo.evaluate(model, series, channels_last=True, metrics=["infidelity", "completeness"])
    assert roles(results) == {"input 0": "continuous", "channel 0 of input 0": "code"}


def test_blanks_reach_a_model_that_takes_them_and_are_named_for_one_that_does_not():
    frame = pd.DataFrame(X.numpy(), columns=list("abcdef"))
    frame.loc[[2, 7], "c"] = np.nan
    inputs = torch.tensor(frame.to_numpy())
    model = zoo.seeded(lambda: Net(lambda net, x: net.out(x.nan_to_num(50)), out=nn.Linear(6, 3)))
    assert zoo.evaluate(model, mlflow_xai.dataset(frame, model(inputs).argmax(1))).metrics["model/accuracy"] == 1
    close(integrated(model, frame, baseline=0), inputs.nan_to_num(0) * model.layers.out.weight.detach()[1])
    with pytest.raises(mlflow_xai.InputError, match=r"rows 2, 7, columns 'c'"):
        zoo.evaluate(zoo.mlp(), frame)


@pytest.mark.parametrize("name", ["integrated_gradients", "occlusion", "gradient_shap"])
def test_an_explanation_does_not_depend_on_the_other_rows(name):
    with pytest.raises(mlflow_xai.InputError, match="needs `baseline`"):
        mlflow_xai.explain(zoo.mlp(), X, name)
    images = zoo.normal(4, 3, 12, 12) + np.arange(4, dtype=np.float32)[:, None, None, None]
    close(mlflow_xai.explain(zoo.cnn(), images, name)[:1], mlflow_xai.explain(zoo.cnn(), images[:1], name, baseline=0))


def test_a_series_that_may_be_steps_by_channels_is_asked_about():
    with pytest.raises(mlflow_xai.InputError, match="channels_last=True"):
        zoo.evaluate(zoo.linear(zoo.normal(3, 300)), zoo.normal(3, 150, 2))


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_a_hugging_face_classifier_takes_its_tokenizers_output(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(vocab_size=30, num_labels=3, **sizes)
    model = zoo.seeded(lambda: getattr(transformers, f"{family}ForSequenceClassification")(config))
    encoded = {"input_ids": IDS, "token_type_ids": 0 * IDS, "attention_mask": MASK}
    encoded = transformers.BatchEncoding(encoded if family == "Bert" else {"input_ids": IDS[:, :3]})
    rows = [model(**{name: part[row : row + 1] for name, part in encoded.items()}).logits for row in range(12)]
    results = zoo.evaluate(model, mlflow_xai.dataset(encoded, torch.cat(rows).argmax(1)))
    assert results.metrics["model/accuracy"] == 1
    assert results.summary.query("metric == 'completeness'")["median"].item() < 0.02
    assert roles(results) == dict.fromkeys(encoded, "fixed") | {"input_ids": "code"}
    assert integrated(model, encoded).keys() == encoded.keys()

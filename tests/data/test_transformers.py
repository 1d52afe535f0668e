"""Models of the transformers flavour, small and with random weights. The examples run pretrained ones."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from captum import attr
from PIL import Image

import mlflow_xai
from mlflow_xai.config import Options
from mlflow_xai.data.texts import Texts, Tokens
from mlflow_xai.inputs.kind import Drawing
from mlflow_xai.predictors.predictor import open_predictor
from tests import zoo

transformers = pytest.importorskip("transformers")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "example", "film", "##s", "<", "b", ">"]
TEXTS = ["a good film", "bad", "a bad bad film <b> zebra", "good films", "a bad example"]
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8, "intermediate_size": 8}


@pytest.fixture(scope="module")
def classifier():
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})
    config = transformers.BertConfig(
        vocab_size=len(WORDS), initializer_range=0.3, id2label={0: "no", 1: "yes"}, **SMALL
    )
    model = zoo.seeded(lambda: transformers.BertForSequenceClassification(config))
    return transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")


def test_tokens_get_captums_attributions_and_special_ones_get_none(classifier):
    batch, model = classifier.tokenizer(TEXTS, padding=True, return_tensors="pt"), classifier.model
    baseline = batch["input_ids"].masked_fill(~torch.isin(batch["input_ids"], torch.tensor([0, 2, 3])), 4)

    def odds(ids, mask):
        return model(ids, mask).logits.diff()[:, 0]

    method = attr.LayerIntegratedGradients(odds, model.get_input_embeddings())
    expected = method.attribute(batch["input_ids"], baseline, additional_forward_args=batch["attention_mask"]).sum(2)
    found = mlflow_xai.explain(classifier, TEXTS, "integrated_gradients", target="yes")
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-4, rtol=1e-3)


def test_a_logged_text_model_is_graded_whatever_the_lengths_in_a_batch(classifier, store):
    import mlflow

    labels = [found["label"] for found in classifier(TEXTS)]
    with mlflow.start_run():
        uri = mlflow.transformers.log_model(classifier, name="text", pip_requirements=[], signature=False).model_uri
    options = {
        "explainers": ["integrated_gradients", "smoothgrad", "occlusion", "kernel_shap", "deeplift"],
        "metrics": ["faithfulness", "completeness", "sparseness"],
    }
    data = mlflow_xai.dataset(TEXTS, labels)
    result = mlflow.models.evaluate(uri, data, model_type="classifier", evaluators="xai", evaluator_config=options)
    stored = mlflow_xai.load(result.run_id)
    zoo.assert_same_scores(stored, zoo.evaluate(classifier, data, batch_size=1, **options), 5e-3)
    assert result.metrics["model/accuracy"] == 1
    assert result.metrics["xai/completeness/integrated_gradients"] < 0.02
    assert zoo.scores(stored, "sparseness")[1] == 0  # one token, and no special ones beside it
    assert "deeplift" in set(stored.skipped["explainer"])


def piped(family="Bert", tokenizer=None, served=(), **settings):
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)}, **tokenizer or {})
    config = getattr(transformers, f"{family}Config")(vocab_size=len(WORDS), initializer_range=0.5, **SMALL | settings)
    model = zoo.seeded(lambda: getattr(transformers, f"{family}ForSequenceClassification")(config))
    return transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu", **dict(served))


def our_odds(pipeline, texts):
    """The log-odds of the second class, from one batch, and the predictor."""
    predictor = open_predictor(pipeline, mlflow_xai.dataset(texts).samples, Options(), torch.device("cpu"))
    return predictor.predict(np.arange(len(predictor.source)))[:, 1], predictor


def its_odds(pipeline, texts, **settings):
    found = pipeline(texts, top_k=None, function_to_apply="none", **settings)
    return torch.tensor([sum(c["score"] * (1 if c["label"] == "LABEL_1" else -1) for c in row) for row in found])


LONG = [*TEXTS, "good " * 9 + "bad film " * 9]


@pytest.mark.parametrize(
    ("settings", "cut", "padded"),
    [
        ({"tokenizer": {"truncation_side": "left"}, "served": {"truncation": True, "max_length": 6}}, None, True),
        ({"tokenizer": {"model_max_length": 8}}, None, True),
        ({"tokenizer": {"padding_side": "left"}, "served": {"padding": "max_length", "max_length": 32}}, None, True),
        ({"max_position_embeddings": 12}, 12, True),
        ({"family": "Roberta", "max_position_embeddings": 12, "pad_token_id": 0, "type_vocab_size": 2}, 11, True),
        ({"family": "GPT2", "bos_token_id": 2, "eos_token_id": 3}, None, True),
        ({"family": "XLNet", "d_head": 4, "d_inner": 8, "pad_token_id": 0}, None, False),
    ],
)
def test_predictions_equal_the_pipelines_own_on_long_and_mixed_texts(settings, cut, padded):
    pipeline = piped(**settings)
    found, predictor = our_odds(pipeline, LONG)
    expected = its_odds(pipeline, LONG, **({"truncation": True, "max_length": cut} if cut else {}))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert predictor.notes == ((f"1 texts are cut to the model's limit of {cut} tokens.",) if cut else ())
    assert predictor._pads == padded  # XLNet reads its last position, whatever stands there
    assert mlflow_xai.explain(pipeline, LONG, "input_x_gradient").any(1).all()


def test_a_model_that_insists_on_token_ids_has_each_token_removed_from_its_encoder_and_its_decoder():
    ends = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 3}
    pipeline = piped("Bart", decoder_layers=1, decoder_attention_heads=2, init_std=0.3, num_labels=2, **ends)
    masked = its_odds(pipeline, ["[MASK] good film", "a [MASK] film", "a good [MASK]"])
    odds, empty = its_odds(pipeline, [TEXTS[0], "[MASK] [MASK] [MASK]"])
    for explainer in ("occlusion", "feature_ablation"):
        found = mlflow_xai.explain(pipeline, TEXTS[:2], explainer, target=1)[0, 1:4]
        torch.testing.assert_close(found, odds - masked, atol=1e-4, rtol=1e-3, check_dtype=False)
    for explainer in ("shapley", "kernel_shap"):
        found = mlflow_xai.explain(pipeline, TEXTS[:1], explainer, target=1)
        assert float(found.sum()) == pytest.approx(float(odds - empty), abs=0.01)


def test_pairs_in_each_form_get_the_pipelines_scores_and_captums_attributions():
    pipeline, pairs = piped(), [("a good", "film"), ("bad", "a example"), ("good films", "a bad bad film")]
    first, second = map(list, zip(*pairs))
    served = [{"text": a, "text_pair": b} for a, b in pairs]
    for form in (pairs, served, (first, second), pd.DataFrame({"text_pair": second, "text": first})):
        torch.testing.assert_close(our_odds(pipeline, form)[0], its_odds(pipeline, served), atol=1e-4, rtol=1e-4)
    batch, model = pipeline.tokenizer(first, second, padding=True, return_tensors="pt"), pipeline.model
    method = attr.LayerGradientXActivation(
        lambda ids: model(**dict(batch) | {"input_ids": ids}).logits.diff()[:, 0], model.get_input_embeddings()
    )
    expected = method.attribute(batch["input_ids"]).sum(2) * (batch["input_ids"] > 4)
    torch.testing.assert_close(mlflow_xai.explain(pipeline, pairs, "input_x_gradient", target=1), expected.detach())
    options = {"explainers": ["attnlrp", "occlusion"], "metrics": ["faithfulness", "sparseness"]}
    zoo.assert_same_scores(*(zoo.evaluate(pipeline, pairs, batch_size=n, **options) for n in (1, 3)), 5e-3)
    with pytest.raises(mlflow_xai.InputError, match="Row 1 of the inputs is not a pair"):
        mlflow_xai.dataset([("a", "b"), ("a", None)])


def test_the_config_says_whether_the_head_gives_numbers_or_findings():
    rater = piped(num_labels=1, problem_type="regression")
    ratings = np.array([found["score"] for found in rater(TEXTS)])
    results = zoo.evaluate(rater, mlflow_xai.dataset(TEXTS, ratings + 0.5), metrics=["fairness"])
    assert results.metrics["model/rmse"] == pytest.approx(0.5, abs=1e-4)

    tagger = piped(id2label={0: "rude", 1: "spam", 2: "long"}, problem_type="multi_label_classification")
    spam = np.array([{c["label"]: c["score"] for c in row}["spam"] for row in tagger(TEXTS, top_k=None)])
    data = mlflow_xai.dataset(TEXTS, pd.DataFrame({"spam": spam > np.median(spam), "rude": True, "long": False}))
    threshold = np.median(spam) + 1e-5
    results = zoo.evaluate(
        tagger, data, task="classification", target="spam", threshold=threshold, metrics=["fairness"]
    )
    assert results.metrics["model/accuracy"] == 1
    with pytest.raises(mlflow_xai.InputError, match="Pick one with `target`"):
        zoo.evaluate(tagger, data)


@pytest.mark.parametrize(
    ("text", "words", "pieces"),
    [
        ("Good films, zebra's <b>", ["Good", "films", ",", "zebra's", "<", "b", ">"], [1, 2, 1, 3, 1, 1, 1]),
        (("films", "a film"), ["films", "\N{DOUBLE VERTICAL LINE}", "a", "film"], [2, 0, 1, 1]),
    ],
)
def test_a_picture_has_whole_words_with_the_sum_over_their_pieces(classifier, text, words, pieces):
    model = zoo.opened(classifier, [text])
    relevance = torch.arange(1.0, sum(pieces) + 1)
    drawing = Drawing(0, relevance, {"map": relevance[None]}, None, relevance, relevance)
    picture = model.reader.features.inputs[0].picture(drawing)
    assert picture.labels == words
    assert picture.maps["map"].tolist() == [part.sum() for part in relevance.split(pieces)]


def test_a_tokenizer_without_offsets_gives_whole_words_too():
    tokenizer = transformers.ByT5Tokenizer()
    encode = partial(tokenizer, return_tensors="pt")
    words, owners = Tokens(Texts(["so good!"]), tokenizer, encode, None).words(0)
    assert (words, owners.tolist()) == (["so", "good", "!"], [0, 0, 1, 1, 1, 1, 1, 2])


def test_a_vision_transformer_reads_files_through_its_own_processor():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=3, initializer_range=0.3, **SMALL)
    processor = transformers.ViTImageProcessorPil(size={"height": 16, "width": 16})
    model = zoo.seeded(lambda: transformers.ViTForImageClassification(config))
    pipeline = transformers.pipeline("image-classification", model, image_processor=processor, device="cpu")
    files = [f"{row}.png" for row in range(4)]
    for row, file in enumerate(files):
        Image.fromarray(np.random.default_rng(row).integers(0, 255, (24, 36, 3), dtype=np.uint8)).save(file)
    labels = [pipeline(Image.open(file))[0]["label"] for file in files]
    results = zoo.evaluate(pipeline, mlflow_xai.dataset(files, labels, masks=np.ones((4, 24, 36), bool)))
    assert results.metrics["model/accuracy"] == results.metrics["xai/pointing_game/saliency"] == 1
    assert results.metrics["xai/model_parameter_randomisation/saliency"] < 0.9
    assert "xai/pointing_game/gradcam" in results.metrics

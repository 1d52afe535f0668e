"""Models of the transformers flavour, small and with random weights. The examples run pretrained ones."""

import numpy as np
import pytest
import torch
from captum import attr
from PIL import Image

import mlflow_xai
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

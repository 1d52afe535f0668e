import inspect
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from captum import attr

import mlflow_xai
from tests import zoo


def test_a_callable_scores_as_the_built_in_that_it_spells_out():
    def own(model, inputs, target):
        coarse = attr.LayerGradCam(model, model[5]).attribute(inputs.requires_grad_(), target, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, (12, 12), "bilinear")[:, 0].detach().numpy()

    mine, built_in = (zoo.evaluate(zoo.cnn(), zoo.image_data(), explainers={"gradcam": how}) for how in (own, {}))
    zoo.assert_same_scores(mine, built_in, 5e-3)  # rounding reorders the near ties of an upsampled map


@pytest.mark.parametrize(
    "noisy",
    [
        lambda model, inputs, target, generator: torch.rand(inputs.shape, generator=generator),
        lambda model, inputs, target: torch.rand_like(inputs),
        lambda model, inputs, target: np.random.rand(*inputs.shape),
    ],
)
def test_a_random_callable_sees_the_same_draws_for_a_row_every_time(noisy):
    options = {"explainers": {"noisy": noisy}, "metrics": ["sparseness", "max_sensitivity"]}
    results = zoo.evaluate(zoo.mlp(), zoo.normal(5, 6), **options)
    zoo.assert_same_scores(results, zoo.evaluate(zoo.mlp(), zoo.normal(5, 6), batch_size=2, **options))
    assert results.metrics["xai/max_sensitivity/noisy"] == 0
    assert len(set(zoo.scores(results, "sparseness"))) == 5


def test_a_bug_in_a_callable_is_an_error_and_not_a_skip():
    with pytest.raises(ZeroDivisionError):
        zoo.evaluate(zoo.mlp(), zoo.normal(5, 6), explainers={"broken": lambda model, inputs, target: 1 / 0})


def test_one_method_can_run_under_two_labels_with_their_own_baselines():
    explainers = {"zero": {"method": "integrated_gradients", "baseline": 0}, "mean": {"method": "integrated_gradients"}}
    found = zoo.evaluate(zoo.mlp(), zoo.normal(9, 6) + 1, explainers=explainers).metrics
    assert (
        max(found["xai/completeness/zero"], found["xai/completeness/mean"], found["xai/input_invariance/mean"]) < 1e-3
    )
    assert found["xai/input_invariance/zero"] > 0.1


def test_decorators_register_a_metric_and_an_explainer():
    @mlflow_xai.explainer
    def scaled(model, inputs, target, *, factor: float = 1.0):
        return inputs * factor

    @mlflow_xai.metric("complexity", better="lower")
    def above(batch, explanation, *, level: float = 0.0):
        """How many features are above a level?"""
        return (explanation.relevance > level).sum(1)

    x = zoo.normal(7, 6)
    results = zoo.evaluate(zoo.mlp(), x, explainers={"scaled": {"factor": 2}}, metrics={"above": {"level": 1}})
    np.testing.assert_array_equal(zoo.scores(results, "above"), (2 * x > 1).sum(1))
    with pytest.raises(mlflow_xai.InputError, match="built-in"):
        mlflow_xai.metric(better="lower", name="road")(above)


def test_an_installed_package_registers_through_its_entry_point(tmp_path):
    (tmp_path / "package").mkdir()
    project = '[project]\nname = "extra"\nversion = "1"\n[project.entry-points."mlflow_xai.plugins"]\nextra = "extra"\n'
    (tmp_path / "package" / "pyproject.toml").write_text(project)
    module = """
        import mlflow_xai
        @mlflow_xai.metric(better="higher", paper="Our own")
        def peak(batch, explanation):
            return explanation.relevance.amax(1)
    """
    (tmp_path / "package" / "extra.py").write_text(textwrap.dedent(module))
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-build-isolation", "--target", "."]
    subprocess.run([*install, "./package"], check=True)
    script = """
        import mlflow_xai, mlflow_xai.cli
        print(mlflow_xai.evaluate(None, mlflow_xai.dataset(attributions={"a": [[1.0, 3.0]]}), metrics="peak").metrics)
        mlflow_xai.cli.main(["list"])
    """
    printed = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)], check=True, capture_output=True, text=True
    )
    assert "{'xai/peak/a': 3.0}" in printed.stdout
    assert "Our own" in printed.stdout


def test_annotations_may_name_types_that_are_never_imported():
    def own(model: Module, inputs: Tensor, target: Tensor, *, factor: float = 1.0) -> Tensor:  # noqa: F821
        return inputs * factor

    x = zoo.normal(3, 6)
    np.testing.assert_array_equal(mlflow_xai.explain(zoo.mlp(), x, own, factor=2), 2 * x)
    assert "Results" in str(inspect.signature(mlflow_xai.evaluate))

"""The command line. Each command imports what it needs, so that help is instant."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from mlflow_xai import __version__
from mlflow_xai.core.errors import InputError

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
_EXPERIMENT = click.option("--experiment", help="The MLflow experiment of the new run.")


class _BadInput(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(__version__)
def main() -> None:
    """Explain a PyTorch model, grade the explanations and measure fairness, in MLflow.

    Runs go to MLFLOW_TRACKING_URI, or to mlflow.db in the working folder. The exit status is 1 for a failed gate and
    2 for bad input.
    """


@main.command()
def demo() -> None:
    """Expose a model that cheats, and audit one for fairness."""
    from mlflow_xai import demo

    demo.run()


@main.command()
@click.argument("model")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.option("--config", "-c", help="A YAML file of options.")
@click.option("--option", "-o", "settings", multiple=True, metavar="NAME=VALUE", help="One option, with a YAML value.")
@click.option(
    "--require", multiple=True, metavar="'KEY>=NUMBER'", help="Exit with 1 unless the metric is there and meets this."
)
@_EXPERIMENT
@click.option("--run-name")
def evaluate(
    model: str,
    data: Path,
    config: str | None,
    settings: tuple[str, ...],
    require: tuple[str, ...],
    experiment: str | None,
    run_name: str | None,
) -> None:
    """Evaluate a logged model on a data file, and log the results.

    MODEL is a model URI, or "none" for stored predictions or attributions. DATA is a .csv, .tsv, .parquet or .npz file,
    or a folder with one folder of images for each class.
    """
    with _starting():
        from mlflow_xai.config import parse
        from mlflow_xai.data.files import parse_yaml, read_config, read_data
        from mlflow_xai.gate import Requirement, unmet

        requirements = [Requirement.parse(text) for text in require]
        given = read_config(Path(config)) if config else {}
        for name, equals, value in (setting.partition("=") for setting in settings):
            if not equals:
                raise InputError(f"--option takes NAME=VALUE, but was given {name!r}.")
            given[name.strip()] = parse_yaml(value, f"The value of {name}")
        options = parse(given)
        samples = read_data(data, options)

        from mlflow_xai import api
        from mlflow_xai.tracking import models, runs
        from mlflow_xai.tracking.dataset import XaiDataset

        loaded, model_id = (None, None) if model.lower() == "none" else models.load(model)
    module, samples, options = api.fitted(loaded, samples, options)
    runs.use_experiment(experiment)
    results = api.run(module, samples, options, show=click.echo)
    run_id = runs.log_to_run(results, None, run_name, model_id, XaiDataset(samples))
    click.echo(f"\nLogged to run {run_id}.")
    _exit_on(unmet(requirements, results))


@main.command()
@click.argument("run_ids", nargs=-1)
@click.option("--experiment", help="Compare all evaluations in this experiment, oldest first.")
@click.option("--metric-prefix", help="Which of a run's evaluations to take. By default its last.")
@click.option("--output", "--html", "-o", type=_NEW_FILE, help="Write a page with heatmaps here, or Markdown to a .md.")
@click.option("--markdown", type=_NEW_FILE, help="Write the decision here, for a pull request.")
@click.option(
    "--fail-on-worse",
    is_flag=True,
    help="Exit with 1 on a clear new problem, or a key that is worse, has vanished or cannot be judged.",
)
@click.option("--only", multiple=True, metavar="PATTERN", help="Fail only on these keys, such as 'fairness/*'.")
def compare(
    run_ids: tuple[str, ...],
    experiment: str | None,
    metric_prefix: str | None,
    output: Path | None,
    markdown: Path | None,
    fail_on_worse: bool,
    only: tuple[str, ...],
) -> None:
    """Compare logged evaluations against the first."""
    from mlflow_xai import api
    from mlflow_xai.gate import regressions
    from mlflow_xai.tracking import runs

    others = [run for run in runs.in_experiment(experiment) if run not in run_ids] if experiment else []
    comparison = api.compare([*run_ids, *others], metric_prefix=metric_prefix)
    click.echo(comparison)
    for path in filter(None, (output, markdown)):
        path.parent.mkdir(parents=True, exist_ok=True)
        as_markdown = path is markdown or path.suffix == ".md"
        path.write_text(comparison.markdown() if as_markdown else comparison.html(), encoding="utf-8")
    if fail_on_worse or only:
        _exit_on(regressions(comparison, only or ["*"]))


@main.command("ground-truth")
@click.argument("heatmap_dir", type=_FOLDER)
@click.argument("mask_dir", type=_FOLDER)
@click.argument("output_dir", type=click.Path(file_okay=False, path_type=Path))
@click.option("--name", required=True, help="The start of the four files' names.")
@click.option("--metric", type=click.Choice(["rank", "mass"]), default="rank", show_default=True)
@click.option("--indices", type=_FILE, help="A file of the indices to score, one a line. By default all.")
@click.option(
    "--log", "--mlflow", "logged", is_flag=True, help="Also log the statistics and the files to an MLflow run."
)
@_EXPERIMENT
def ground_truth(
    heatmap_dir: Path,
    mask_dir: Path,
    output_dir: Path,
    name: str,
    metric: str,
    indices: Path | None,
    logged: bool,
    experiment: str | None,
) -> None:
    """Score heatmaps against masks, as CLEVR-XAI does.

    Both folders hold <index>.npy: heatmaps of shape (C, H, W), and boolean masks of shape (H, W).
    """
    from mlflow_xai import ground_truth

    ground_truth.check_name(output_dir, name, metric)
    chosen = ground_truth.chosen_indices(heatmap_dir, indices)
    if logged or experiment:
        from mlflow_xai.tracking import runs

        runs.use_experiment(experiment)
    output_dir.mkdir(parents=True, exist_ok=True)
    scored = ground_truth.score(heatmap_dir, mask_dir, chosen, metric)
    files = ground_truth.write(scored, output_dir, name)
    click.echo(files[2].read_text(encoding="utf-8"), nl=False)
    if undefined := [f"{count} under {pooling}" for pooling, count in scored.undefined.items() if count]:
        click.echo(f"\nUndefined, for a zero map or an empty mask, and left out: {'; '.join(undefined)}.")
    if logged or experiment:
        click.echo(
            f"\nLogged to run {runs.log_ground_truth(name, metric, scored.statistics, scored.undefined, files)}."
        )


@main.command("list")
def list_all() -> None:
    """List every metric and explainer."""
    from mlflow_xai.engine.catalogue import tables
    from mlflow_xai.report.terminal import aligned

    click.echo("\n\n".join(map(aligned, tables().values())))


@contextmanager
def _starting() -> Iterator[None]:
    """Saves seconds: the garbage collector skips the imported libraries, and MLflow does not import Lightning."""
    autolog = "mlflow.pytorch._lightning_autolog"
    gc.disable()
    sys.modules.setdefault(autolog, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[autolog] is None:
            del sys.modules[autolog]
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings report every frozen object as a leak
        gc.enable()


def _exit_on(failures: list[str]) -> None:
    if failures:
        click.echo("\n".join(failures), err=True)
        sys.exit(1)

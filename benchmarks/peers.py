"""The same work in Quantus and in Captum's metrics, each at its best.

Quantus gets attributions that are made once for all its metrics, no normalisation but where it needs it, no warnings,
and the fastest of several batch sizes.
"""

import copy
import warnings

import numpy as np
import torch
from captum import attr, metrics

EXPLAINERS = {"saliency": attr.Saliency, "input_x_gradient": attr.InputXGradient}


class Peer:
    def __init__(self, model, inputs, batch_size, device="cpu", masks=None):
        self.model, self.device, self.batch_size = (
            copy.deepcopy(model).to(device).requires_grad_(False),
            device,
            batch_size,
        )
        self.shape, self.masks = inputs.shape[1:], masks
        self.inputs = inputs[:, None] if inputs.ndim == 2 else inputs
        if inputs.ndim == 2:
            self.model = torch.nn.Sequential(torch.nn.Flatten(), self.model).eval()

    def _batches(self, *arrays):
        return zip(*(torch.as_tensor(values, device=self.device).split(self.batch_size) for values in arrays))

    def targets(self):
        with torch.no_grad():
            scores = torch.cat([self.model(x) for (x,) in self._batches(self.inputs)])
        self.classes = scores.shape[1]
        return scores.argmax(1).cpu().numpy()

    def explain(self, model, inputs, targets, method, **_):
        """Summed over channels, as our metrics take them."""
        captum, batches = EXPLAINERS[method](model), self._batches(inputs.astype(np.float32, copy=False), targets)
        maps = [captum.attribute(x.detach().requires_grad_(), target=y).detach() for x, y in batches]
        return torch.cat(maps).sum(1, keepdim=True).cpu().numpy()

    def _metric(self, name, given):
        import quantus

        values, radius = self.inputs[0].size, 0.1 * float(self.inputs.std())
        plain = {"normalise": False, "return_aggregate": False, "disable_warnings": True}
        removed = {"perturb_baseline": 0.0}
        kind, settings = {
            "faithfulness_correlation": (
                quantus.FaithfulnessCorrelation,
                {"nr_runs": given.get("runs", 100), "subset_size": round(values / self.inputs.shape[1] / 10)} | removed,
            ),
            "pixel_flipping": (quantus.PixelFlipping, {"features_in_step": values // given.get("steps", 1)} | removed),
            "max_sensitivity": (quantus.MaxSensitivity, {"nr_samples": 10, "lower_bound": radius}),
            "avg_sensitivity": (quantus.AvgSensitivity, {"nr_samples": 10, "lower_bound": radius}),
            "sparseness": (quantus.Sparseness, {"normalise": True}),
            "complexity": (quantus.Complexity, {}),
            "random_logit": (quantus.RandomLogit, {"num_classes": self.classes}),
            "pointing_game": (quantus.PointingGame, {"abs": True}),
            "relevance_rank_accuracy": (quantus.RelevanceRankAccuracy, {"abs": True}),
            "relevance_mass_accuracy": (quantus.RelevanceMassAccuracy, {"abs": True}),
            "model_parameter_randomisation": (quantus.MPRT, {"return_average_correlation": True, "skip_layers": False}),
            "input_invariance": (quantus.InputInvariance, {}),
            "road": (quantus.ROAD, {"percentages": list(range(10, 100, 10))}),
        }[name]
        return kind(**plain | settings)

    def quantus(self, explainers, wanted):
        """(explainer, metric) to Quantus's scores."""
        found, targets = {}, self.targets()
        with warnings.catch_warnings(action="ignore"):
            for method in explainers:
                maps = self.explain(self.model, self.inputs, targets, method)
                for name, given in wanted.items():
                    found[method, name] = self._metric(name, given)(
                        model=self.model,
                        x_batch=self.inputs,
                        y_batch=targets,
                        a_batch=maps,
                        s_batch=None if self.masks is None else self.masks[:, None],
                        channel_first=True,
                        explain_func=self.explain,
                        explain_func_kwargs={"method": method},
                        device=self.device,
                        batch_size=len(targets) if name == "road" else self.batch_size,
                    )
        return found

    def captum_sensitivities(self, explainers):
        """`captum.metrics` has the largest change only, and is not charged for the mean."""
        found, targets = {}, self.targets()
        with warnings.catch_warnings(action="ignore"):
            for method in explainers:
                captum = EXPLAINERS[method](self.model)
                settings = {"perturb_radius": 0.1, "n_perturb_samples": 10, "max_examples_per_batch": self.batch_size}
                batches = self._batches(self.inputs, targets)
                largest = [metrics.sensitivity_max(captum.attribute, x, target=y, **settings) for x, y in batches]
                found[method, "max_sensitivity"] = torch.cat(largest).cpu().numpy()
        return found

"""Each metric for one sample, written the plain way. A new metric adds its formula here for the harness."""

from dataclasses import dataclass

import numpy as np
import torch
from captum.metrics import infidelity as captum_infidelity
from scipy import stats

from mlflow_xai.core.streams import Stream
from mlflow_xai.passes import removal


@dataclass
class Sample:
    model: torch.nn.Module
    x: np.ndarray
    mask: np.ndarray
    row: int
    mean: np.ndarray
    std: np.ndarray
    randomised: list

    def __post_init__(self):
        self.target = int(self.logits(self.x).argmax())
        self.map = self.explain(self.x)
        self.relevance = self.map.sum(0).ravel()
        self.order = np.argsort(-self.relevance)

    def logits(self, x):
        return self.model(torch.tensor(x[None], dtype=torch.float32))[0].detach().double().numpy()

    def f(self, x):
        return self.logits(x)[self.target]

    def p(self, x):
        return np.exp(self.f(x)) / np.exp(self.logits(x)).sum()

    def gradient(self, x, target=None, model=None):
        inputs = torch.tensor(x[None], dtype=torch.float32, requires_grad=True)
        score = (model or self.model)(inputs)[0, self.target if target is None else target]
        return torch.autograd.grad(score, inputs)[0][0].double().numpy()

    def explain(self, x, **others):
        return (x - self.mean) * self.gradient(x, **others)

    def without(self, pixels):
        gone = np.isin(np.arange(self.mask.size), pixels).reshape(self.mask.shape)
        return np.where(gone, self.mean, self.x)

    def stream(self, purpose):
        return Stream(0, purpose, np.array([self.row]), torch.device("cpu"))

    def noise(self, draws):
        return self.stream("noise").uniform(self.x.shape, range(draws))[:, 0].numpy() * 0.1 * self.std


def explainer(model, inputs, target, baseline):
    """The explainer that `Sample.explain` spells out."""
    inputs.requires_grad_()
    return (inputs - baseline) * torch.autograd.grad(model(inputs).gather(1, target[:, None]).sum(), inputs)[0]


def faithfulness_correlation(s):
    members, repeats = removal._design(0, s.mask.size, round(0.1 * s.mask.size), 100, torch.device("cpu"))
    shuffle = s.stream("subsets").permutation(s.mask.size)[0].numpy()
    subsets = [np.flatnonzero(np.isin(shuffle, subset)) for subset in members[repeats]]
    assert {len(subset) for subset in subsets} == {14}
    falls = [s.f(s.x) - s.f(s.without(subset)) for subset in subsets]
    return stats.pearsonr([s.relevance[subset].sum() for subset in subsets], falls)[0]


def _area(s, removed):
    counts = np.linspace(0, s.mask.size, 21).round().astype(int)
    return np.trapezoid([s.p(s.without(removed(count))) for count in counts], counts / s.mask.size)


def pixel_flipping(s):
    return _area(s, lambda count: s.order[:count])


def pixel_flipping_lerf(s):
    return _area(s, lambda count: s.order[::-1][:count])


def insertion(s):
    return _area(s, lambda count: s.order[count:])


def imputed(x, pixels):
    """A dense solve: each removed pixel is the mean of its neighbours, those across a corner counting half."""
    height, width = x.shape[1:]
    system, values = np.eye(height * width), x.reshape(len(x), -1).T.astype(float)
    for pixel in pixels:
        system[pixel], values[pixel] = 0, 0
        for down, along in np.ndindex(3, 3):
            i, j = pixel // width + down - 1, pixel % width + along - 1
            if 0 <= i < height and 0 <= j < width and (down, along) != (1, 1):
                weight = 2 if 1 in (down, along) else 1
                system[pixel, pixel] += weight
                system[pixel, i * width + j] -= weight
    return np.linalg.solve(system, values).T.reshape(x.shape)


def road(s, order=None):
    grain = 0.01 * s.std * s.stream("road").normal(s.x.shape)[0, 0].numpy()
    held = []
    for share in np.arange(1, 10) / 10:
        pixels = (s.order if order is None else order)[: round(share * s.mask.size)]
        gone = np.isin(np.arange(s.mask.size), pixels).reshape(s.mask.shape)
        held.append(s.logits(imputed(s.x, pixels) + gone * grain).argmax() == s.target)
    return np.mean(held)


def road_lerf(s):
    return road(s, s.order[::-1])


def comprehensiveness(s):
    return np.mean([s.p(s.x) - s.p(s.without(s.order[:count])) for count in (1, 7, 14, 29, 72)])


def sufficiency(s):
    return np.mean([s.p(s.x) - s.p(s.without(s.order[count:])) for count in (1, 7, 14, 29, 72)])


def infidelity(s):
    noise = torch.tensor(s.noise(50), dtype=torch.float32)
    x, attribution = (torch.tensor(values[None], dtype=torch.float32) for values in (s.x, s.map))
    settings = {"target": s.target, "n_perturb_samples": 50, "normalize": True}
    return float(captum_infidelity(s.model, lambda x: (noise, x - noise), x, attribution, **settings))


def pointing_game(s):
    return s.mask.ravel()[(s.map**2).sum(0).argmax()]


def relevance_rank_accuracy(s):
    return s.mask.ravel()[np.argsort(-(s.map**2).sum(0).ravel())[: s.mask.sum()]].mean()


def relevance_mass_accuracy(s):
    return (s.map**2)[:, s.mask].sum() / (s.map**2).sum()


def _change(s, other):
    return np.linalg.norm(other.sum(0).ravel() - s.relevance) / np.linalg.norm(s.relevance)


def max_sensitivity(s):
    return max(_change(s, s.explain(s.x + noise)) for noise in s.noise(10))


def avg_sensitivity(s):
    return np.mean([_change(s, s.explain(s.x + noise)) for noise in s.noise(10)])


def top_k_stability(s):
    def top(attribution):
        return set(np.argsort(-np.abs(attribution.sum(0)).ravel())[:3])

    return np.mean([len(top(s.map) & top(s.explain(s.x + noise))) / 3 for noise in s.noise(10)])


def sparseness(s):
    sizes = np.abs(s.relevance)
    return np.abs(sizes[:, None] - sizes).mean() / (2 * sizes.mean())


def complexity(s):
    return stats.entropy(np.abs(s.relevance))


def _spearman(s, other):
    return stats.spearmanr(np.abs(s.relevance), np.abs(other.sum(0)).ravel())[0]


def model_parameter_randomisation(s):
    return np.mean([_spearman(s, s.explain(s.x, model=model)) for model in s.randomised])


def random_logit(s):
    other = (s.target + 1 + int(s.stream("random_logit").seeds()[0, 0] % 2)) % 3
    return _spearman(s, s.explain(s.x, target=other))


def completeness(s):
    change = s.f(s.x) - s.f(np.broadcast_to(s.mean, s.x.shape))
    return abs(s.map.sum() - change) / max(abs(s.map.sum()), abs(change))


def input_invariance(s):
    return _change(s, (s.x + s.std - (s.mean + s.std)) * s.gradient(s.x))

explainers:
  saliency: {abs: true}
metrics:
  faithfulness_correlation: {runs: 100, fraction: 0.1}
  pixel_flipping: {steps: 20}
  road:
    fractions: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    noise: 0.01
  pointing_game: {}
  relevance_rank_accuracy: {}
  relevance_mass_accuracy: {}
  max_sensitivity: {radius: 0.1, draws: 10}
  avg_sensitivity: {radius: 0.1, draws: 10}
  sparseness: {}
  complexity: {}
  model_parameter_randomisation: {stages: 5}
  random_logit: {}
  completeness: {}
  input_invariance: {shift: 1.0}
  shortcut: {}
controls: true
task: classification
classes: null
threshold: 0.5
target: predicted
output: null
baseline: mean
background: null
pooling: l2-norm,sq
relevance: signed
patch: 1
features: {}
categorical: []
fixed: null
max_samples: 3
inputs: null
targets: null
predictions: null
masks: null
boxes: null
sensitive: []
weights: null
clusters: null
ids: null
image: null
mask_values: null
channels_last: null
privileged: {}
favorable_label: 1
min_group_size: 5
bins: {}
intersect: []
slice_by: null
accept: []
seed: 0
batch_size: null
device: cpu
precision: float32
heatmaps: 1
show: []
progress: false
metric_prefix: ''
step: null
time_budget: null
cache_dir: null
workers: null
ray_address: null

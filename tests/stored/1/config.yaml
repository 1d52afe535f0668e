explainers:
  saliency: {abs: true}
metrics:
  pixel_flipping: {steps: 20}
  road:
    fractions: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    noise: 0.01
controls: true
task: classification
classes: null
threshold: 0.5
target: predicted
output: null
baseline: mean
pooling: l2-norm,sq
relevance: signed
features: {}
categorical: []
max_samples: 256
inputs: null
targets: null
predictions: null
masks: null
sensitive: []
weights: null
clusters: null
ids: null
image: null
mask_values: null
channels_last: null
privileged: {}
favorable_label: 1
min_group_size: 3
bins: {}
intersect: []
slice_by: null
seed: 0
batch_size: null
device: cpu
heatmaps: 1
progress: false
metric_prefix: ''
step: null
time_budget: null
cache_dir: null
workers: null
ray_address: null

description: VirtualHome with the paper's models and settings. Needs CUDA, and access to Llama 3.2.
device: cuda
placement: actors
env:
  id: wormi/VirtualHome-v0
demonstrations:
  env_args: {split: train}
  episodes: 128
domains:
  house-18: {houses: 18}
  house-20: {houses: 20}
  house-22: {houses: 22}
  house-24: {houses: 24}
  house-26: {houses: 26}
  house-28: {houses: 28}
world_models:
  base: meta-llama/Llama-3.2-1B
  kind: whole
  shortlist: null
  objectives: {behaviour: 1, dynamics: 1, affordance: 1}
  primer: {steps: 0}
  training: {steps: 2000, batch_size: 4, learning_rate: 3.0e-5, decay: cosine, max_epochs: null}
  implanting: {steps: 40, learning_rate: 3.0e-5}  # the paper implants only finished world models
retrieval:
  k: 3
  prototypes: 15
  sharpness: 0
composer:
  reasoner: meta-llama/Llama-3.2-3B
  layers: [[7, 13], [15, 27]]
  meta_steps: 8
  inner_steps: 30
  batch_size: 4
  alpha: 1.0e-5
  beta: 0.1
  # The paper doesn't give these.
  subset_sizes: [3]
  subsets: 6
  gain: 1
decoding:
  temperature: 1
evaluation:
  splits:
    seen: {split: seen}
    unseen_scenes: {split: unseen_scenes}
    unseen_tasks: {split: unseen_tasks}

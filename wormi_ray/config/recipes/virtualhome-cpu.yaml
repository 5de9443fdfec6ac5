description: VirtualHome, with a world model for each of the 6 seen scenes. Plays the paper's three columns.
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
  primer: {steps: 450, batch_size: 4, learning_rate: 4.0e-4, renaming: 0.8}
  training: {steps: 10, batch_size: 4, learning_rate: 3.0e-5, renaming: 0.5}
evaluation:
  splits:
    seen: {split: seen}
    unseen_scenes: {split: unseen_scenes}
    unseen_tasks: {split: unseen_tasks}
  batch_size: 25

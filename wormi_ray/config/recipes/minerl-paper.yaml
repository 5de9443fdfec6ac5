description: MineRL trajectories from `wormi import`, with the published β-VAE and Replay-KL. For a GPU.
method: search
device: cuda
imported:
  treechop: episodes/treechop
  navigate: episodes/navigate
encoder: {kind: vae, width: 512, frames: null, epochs: 50, learning_rate: 3.0e-4}
search:
  kind: kl
  exact: true
planet:
  steps: 60000  # 250 epochs of 500,000 steps, in sequences of 32
  batch_size: 64
  state: 512
prediction:
  starts: 20

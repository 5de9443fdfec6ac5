description: Crafter with the β-VAE and Replay-KL that the paper gives Minecraft. For a GPU.
method: search
device: cuda
env:
  id: wormi/Crafter-v0
demonstrations:
  episodes: 80
domains:
  crafter: {}
encoder: {kind: vae, width: 512, frames: null, epochs: 50, learning_rate: 3.0e-4}
search:
  kind: kl
planet:
  steps: 1700  # 250 epochs of 14,000 steps, in sequences of 32
  batch_size: 64
  state: 512
prediction:
  starts: 20

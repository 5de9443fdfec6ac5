description: Seaquest and Space Invaders with the published β-VAE and Replay-KL. For a GPU.
method: search
device: cuda
env:
  id: wormi/Atari-v0
demonstrations:
  episodes: 40
domains:
  seaquest: {game: seaquest}
  space_invaders: {game: space_invaders}
encoder: {kind: vae, width: 128, frames: null, epochs: 250, learning_rate: 5.0e-5}
search:
  kind: kl
planet:
  steps: 2500  # 250 epochs of 20,000 steps, in sequences of 32
  batch_size: 64
  state: 128
prediction:
  starts: 20

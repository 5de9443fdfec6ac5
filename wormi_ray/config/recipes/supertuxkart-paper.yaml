description: The paper's four tracks that ship with the game, with its β-VAE and open-loop plans. For a GPU.
method: search
device: cuda
env:
  id: wormi/SuperTuxKart-v0
  args: {graphics: hd}
domains: &tracks
  fortmagma: {track: fortmagma}
  lighthouse: {track: lighthouse}
  snowmountain: {track: snowmountain}
  volcano_island: {track: volcano_island}
encoder: {kind: vae, width: 128, frames: null, epochs: 250, learning_rate: 5.0e-5}
search:
  kind: kl
planet:
  steps: 1250  # 250 epochs of 10,000 steps, in sequences of 32
  batch_size: 64
  state: 128
prediction:
  starts: 20
planner: {kind: open_loop, search: kl}
evaluation:
  splits: *tracks
  episodes: 50
comparison:
  episodes: 50
  planners:
    rollout: {kind: open_loop, search: rollout, k: 15}
    replay-l2: {kind: open_loop, search: l2, k: 10}
    planet: {kind: planet}

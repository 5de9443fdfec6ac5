method: search
env: {id: CarRacing-v3, args: {continuous: false, max_episode_steps: 1000}}
imported: {roads: episodes/racing}
planet: {steps: 0}  # no baseline to compare with
prediction: {episodes: 1}
evaluation:
  splits: {unseen: {}}
  episodes: 10
  batch_size: 5
  success: {terminated: true, return_above: 849}  # a lap: over 950 for its tiles, less 0.1 a step

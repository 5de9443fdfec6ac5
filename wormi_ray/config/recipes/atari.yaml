description: Seaquest and Space Invaders, predicted from random play. Minutes on 2 cores, and no download.
method: search
env:
  id: wormi/Atari-v0
demonstrations:
  episodes: 30
domains: &games
  seaquest: {game: seaquest}
  space_invaders: {game: space_invaders}
planner:
  kind: look_ahead
evaluation:
  splits: *games
  episodes: 5

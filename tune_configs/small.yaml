description: A small grid over the planner on two Atari games. It needs no download, and ends in minutes on 2 cores.
recipe: atari
set:
  demonstrations.episodes: 10
  planet.steps: 0
  prediction.episodes: 0
space:
  planner.kind: [vote, look_ahead]
  planner.k: [16, 64]
metric: mean_return
validation:
  splits:
    seaquest: {game: seaquest}
    space_invaders: {game: space_invaders}
  episodes: 4

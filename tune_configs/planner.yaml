description: The look-ahead planner's search, k and horizon, on starts of two tracks that evaluation doesn't use.
recipe: supertuxkart
set:
  planner.kind: look_ahead
  planet.steps: 0
  comparison.planners: {}
space:
  planner.search: [l2, rollout]
  planner.k: {low: 8, high: 256, log: true}
  planner.horizon: [5, 20, 80]
algorithm: random
trials: 12
asha: {rounds: 4}
metric: mean_steps
validation:
  splits:
    lighthouse: {track: lighthouse}
    zengarden: {track: zengarden}
  episodes: 8

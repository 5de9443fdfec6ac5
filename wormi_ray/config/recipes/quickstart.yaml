description: Generated ALFWorld games, played on floor plans that it didn't train on. Minutes on 2 cores, and no data.
env:
  id: wormi/ALFWorld-v0
demonstrations:
  env_args: {split: fit, refusals: false}  # it always plays with the admissible commands
  episodes: 180
domains:
  kitchen-chores: {rooms: kitchen, tasks: [heat, cool, clean]}
  kitchen-bathroom: {rooms: [kitchen, bathroom], tasks: [pick, pick_two, clean]}
  bedroom: {rooms: bedroom, tasks: [look, pick, pick_two]}
  livingroom: {rooms: livingroom, tasks: [look, pick_two]}
world_models:
  objectives: {dynamics: 0.1, affordance: 0.1}
  primer: {steps: 350}
  training: {steps: 3}
  held_out: 2
retrieval:
  k: 2
composer:
  meta_steps: 2
  inner_steps: 5
  alpha: 3.0e-5
decoding:
  repetition_penalty: 3  # so little training leaves a greedy search going in circles
evaluation:
  splits:
    valid_unseen: {split: valid_unseen}
  episodes: 60
  batch_size: 30

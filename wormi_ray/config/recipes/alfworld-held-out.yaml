description: The official ALFWorld games with a room and two tasks held out, as in the paper. Plays its three columns.
env:
  id: wormi/ALFWorld-v0
  args: {games: official}
demonstrations:
  env_args: {split: fit}
# The paper doesn't say which room and which two tasks it holds out. Here: kitchens, heating and cooling.
domains:
  bathroom-pick: {rooms: bathroom, tasks: [pick, pick_two]}
  bathroom-clean: {rooms: bathroom, tasks: clean}
  bedroom-pick: {rooms: bedroom, tasks: [pick, pick_two]}
  bedroom-look: {rooms: bedroom, tasks: look}
  livingroom-pick: {rooms: livingroom, tasks: [pick, pick_two]}
  livingroom-look: {rooms: livingroom, tasks: look}
world_models:
  primer: {steps: 800, batch_size: 4, learning_rate: 7.0e-4, renaming: 0.4}
  training: {steps: 15, batch_size: 4, learning_rate: 4.0e-5, renaming: 0.2}
  held_out: 12
decoding:
  repetition_penalty: 3
evaluation:
  # No kitchen is trained on, so those of `fit` are tests here. The official test splits have too few.
  splits:
    seen: {split: valid, rooms: [bathroom, bedroom, livingroom]}
    unseen_scenes: {split: fit, rooms: kitchen, tasks: [pick, pick_two, clean]}
    unseen_tasks: {split: fit, rooms: kitchen, tasks: [heat, cool]}
  episodes: 100
  batch_size: 25

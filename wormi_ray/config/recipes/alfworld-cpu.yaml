description: The official ALFWorld games. Trains on all rooms and tasks of train, and plays valid_unseen.
env:
  id: wormi/ALFWorld-v0
  args: {games: official}
demonstrations:
  env_args: {split: fit, instructions: [template, human]}
domains:
  kitchen-heat-cool: {rooms: kitchen, tasks: [heat, cool]}
  kitchen-clean: {rooms: kitchen, tasks: clean}
  kitchen-pick: {rooms: kitchen, tasks: [pick, pick_two]}
  bathroom: {rooms: bathroom}
  bedroom: {rooms: bedroom}
  livingroom: {rooms: livingroom}
world_models:
  primer: {steps: 1300, batch_size: 4, learning_rate: 7.0e-4}
  training: {steps: 20, batch_size: 4, learning_rate: 4.0e-5}
  held_out: 20
decoding:
  repetition_penalty: 1  # most lost games are circles among places already searched
evaluation:
  splits:
    valid_unseen: {split: valid_unseen}
    valid_seen: {split: valid_seen}

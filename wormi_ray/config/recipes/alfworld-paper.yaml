description: ALFWorld with the paper's models and settings, kitchens unseen. Needs CUDA, and access to Llama 3.2.
device: cuda
placement: actors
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
  base: meta-llama/Llama-3.2-1B
  kind: whole
  shortlist: null
  objectives: {behaviour: 1, dynamics: 1, affordance: 1}
  primer: {steps: 0}
  training: {steps: 2000, batch_size: 4, learning_rate: 3.0e-5, decay: cosine, max_epochs: null}
  implanting: {steps: 40, learning_rate: 3.0e-5}  # the paper implants only finished world models
retrieval:
  k: 3
  prototypes: 15
  sharpness: 0
composer:
  reasoner: meta-llama/Llama-3.2-3B
  layers: [[7, 13], [15, 27]]
  meta_steps: 8
  inner_steps: 30
  batch_size: 4
  alpha: 1.0e-5
  beta: 0.1
  # The paper doesn't give these.
  subset_sizes: [3]
  subsets: 6
  gain: 1
decoding:
  temperature: 1
evaluation:
  splits:
    seen: {split: valid, rooms: [bathroom, bedroom, livingroom]}
    unseen_scenes: {split: fit, rooms: kitchen, tasks: [pick, pick_two, clean]}
    unseen_tasks: {split: fit, rooms: kitchen, tasks: [heat, cool]}

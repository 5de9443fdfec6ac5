description: K, N, and Reptile's α and β together, on VirtualHome's validation tasks.
recipe: virtualhome-cpu  # or a finished run, whose world models are then used as they are
space:
  retrieval.k: [1, 2, 3, 4, 6]
  retrieval.n: [2, 4, 6]
  composer.alpha: {low: 1.0e-5, high: 3.0e-3, log: true}
  composer.beta: {low: 0.1, high: 1.0}
algorithm: optuna
trials: 12
asha: {rounds: 2}
validation:
  splits:
    validation: {split: validation}
  episodes: 48
